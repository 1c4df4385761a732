"""Runs a function with one fixed choice of the signs, bases and order that its decompositions leave open."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._arrays.convert import to_array
from ulpscope._arrays.formats import Array

# Eigenvalues or singular values within this many roundings of the largest share one subspace.
_REPEATED = 16
_NAMES = ("svd", "eig", "eigh", "eigvals", "qr")
# Each has the signs of the even and the odd vectors.
SIGN_PATTERNS = ((1, 1), (-1, 1), (1, -1), (-1, -1))


def _adjoint(x: Array) -> Array:
    return x.conj().T


@dataclass
class Factors:
    """One choice. It gives the same vectors from any solver, so that two functions can be compared."""

    signs: tuple[int, int] = SIGN_PATTERNS[0]
    # Whether an SVD's left vectors decide, or its right ones.
    by_left: bool = False
    # Set once a decomposition has been changed.
    was_used: bool = False

    def _turn(self, vectors: Array, values: Array) -> Array:
        """The unitary matrix that brings the vectors of each value closest to fixed directions."""
        values = np.pad(values, (0, vectors.shape[1] - len(values)))
        is_new = np.abs(np.diff(values)) > _REPEATED * np.finfo(values.dtype).eps * np.abs(values).max()
        turn = np.zeros((len(values),) * 2, vectors.dtype)
        directions = np.random.default_rng(0).standard_normal(vectors.shape[::-1]).T
        for group in np.split(np.arange(len(values)), np.flatnonzero(is_new) + 1):
            left, _, right = np.linalg.svd(_adjoint(vectors[:, group]) @ directions[:, : len(group)])
            turn[np.ix_(group, group)] = left @ right
        return turn * np.resize(self.signs, len(values))

    def _fix(self, name: str, parts: Sequence[Array]) -> None:
        """In place, for one matrix."""
        if name == "svd":
            u, s, vh = parts
            left, right = self._turn(u, s), self._turn(_adjoint(vh), s)
            rank = (s > _REPEATED * np.finfo(s.dtype).eps * s.max()).sum()
            left[:rank, :rank] = right[:rank, :rank] = (left if self.by_left else right)[:rank, :rank]
            u[:], vh[:] = u @ left, _adjoint(right) @ vh
        elif name == "qr":
            q, r, k = parts[0], parts[-1], min(parts[-1].shape)
            signs = np.where(r.diagonal().real < 0, -1, 1) * np.resize(self.signs, k)
            r[:k] *= signs[:, None]
            if q is not r:
                q[:, :k] *= signs
                q[:, k:] = q[:, k:] @ self._turn(q[:, k:], np.zeros(1)) if q.shape[1] > k else 0
        else:
            if name != "eigh":
                # The tilt separates complex conjugates.
                order = np.argsort(self.signs[0] * (parts[0].real + parts[0].imag / np.pi))
                for x in parts:
                    x[:] = x[..., order]
            for vectors in parts[1:]:
                vectors[:] = vectors @ self._turn(vectors, parts[0])

    def _fix_all(self, name: str, result: Any) -> None:
        given = result if isinstance(result, tuple) else (result,)
        parts = [x for x in given if isinstance(x, np.ndarray) and x.size and x.dtype.kind in "fc"]
        if name == "qr":
            parts = parts if parts and parts[-1].ndim > 1 else []
        elif name != "eigvals" and len(parts) != (3 if name == "svd" else 2):
            return  # without vectors nothing is open
        if parts and all(np.isfinite(x).all() for x in parts):
            self.was_used = True
            for index in np.ndindex(parts[0].shape[: -2 if name in ("svd", "qr") else -1]):
                self._fix(name, [x[index] for x in parts])

    def _torch_mode(self) -> Any:
        torch, fix_all = sys.modules["torch"], self._fix_all

        def run(_: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result, full_name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
            if (name := full_name.removeprefix("linalg_")) in _NAMES:
                tensors = [x.data for x in (result if isinstance(result, tuple) else (result,))]
                if full_name == "svd":  # this one gives V, and not its adjoint
                    tensors[2] = tensors[2].mH
                fix_all(name, arrays := tuple(to_array(x).copy() for x in tensors))
                for tensor, x in zip(tensors, arrays, strict=True):
                    tensor.copy_(torch.from_numpy(x))
            return result

        return type("FixedFactors", (torch.overrides.TorchFunctionMode,), {"__torch_function__": run})()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """NumPy's and SciPy's factors are changed as they are returned, so any import of them is seen."""

        def on_return(frame: Any, event: str, result: Any) -> None:
            is_decomposition = event == "return" and frame.f_code.co_name in _NAMES
            if is_decomposition and frame.f_globals["__name__"].startswith(("numpy.linalg", "scipy.linalg")):
                self._fix_all(frame.f_code.co_name, result)

        before = sys.getprofile()
        with self._torch_mode() if "torch" in sys.modules else contextlib.nullcontext():
            sys.setprofile(before or on_return)
            try:
                yield
            finally:
                sys.setprofile(before)
