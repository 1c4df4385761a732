"""The test that `check` exports for one cell of the scorecard, and two rivals that also choose inputs."""

import dataclasses
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from scorecard import SEED, TORCH
from scorecard_cells import Cell, Kernel, on_tensors

import ulpscope as us
from ulpscope._experiments.check.exported.candidates import CandidateCases
from ulpscope._experiments.check.exported.choice import Choice, choose
from ulpscope._experiments.check.exported.limits import ExpectedOutput
from ulpscope._experiments.check.exported.writing import running, written
from ulpscope._experiments.check.process import Process
from ulpscope._sides.side import convert, read_result

LENGTHS, MATRIX_LENGTHS = [2, 3, 17, 33, 1025], [2, 3, 17]
# The export has not seen the draws from this one on.
FIRST_DRAW, FRESH_TESTS, SOUND_RUNS = 1000, 12, 10
Arrays = Sequence[np.ndarray]


def _convolved(rng: Any, channels: int = 8, height: int = 6, width: int = 6, filters: int = 4) -> Arrays:
    return rng.normal(0, 1, (1, channels, height, width)), rng.normal(0, 0.1, (filters, channels, 3, 3))


def _system(rng: Any, n: int = 8, columns: int = 2) -> Arrays:
    return rng.standard_normal((n, n)) + 8 * np.eye(n), rng.standard_normal((n, columns))


def _covariance(rng: Any, n: int = 8) -> Arrays:
    x = rng.standard_normal((n, 3 * n))
    return (x @ x.T / (3 * n),)


# Inputs with structure come from a function of sizes.
SIZED: dict[str, Callable[..., Arrays]] = {"conv2d": _convolved, "solve": _system, "cholesky": _covariance}


class Probe(NamedTuple):
    """One case of a test. `fails` takes a function of arrays."""

    name: str
    arrays: Arrays
    fails: Callable[[Kernel], bool]


class Test(NamedTuple):
    probes: list[Probe]
    # For each fresh draw of all its inputs, whether torch's own kernel fails it.
    fresh: list[bool]


def checked(cell: Cell) -> Any:
    family = cell.family
    inputs = SIZED.get(family.op) or tuple(
        convert(x, "torch") for x in cell.draw(np.random.default_rng(SEED))
    )
    sizes = MATRIX_LENGTHS if family.op in (*SIZED, "matrix_exp") else LENGTHS
    kernel = us.on("torch", family.kernel)
    # A fork saves importing torch twice for each cell.
    module = importlib.import_module("ulpscope._experiments.check.check")
    with mock.patch.object(module, "Process", lambda job, forked: Process(job, True)):
        return us.check(
            kernel, kernel, inputs, dtypes=cell.dtype, sizes=sizes, layouts=[], grad=False, seed=SEED
        )


@dataclasses.dataclass
class Exported:
    cell: Cell
    choice: Choice
    candidates: CandidateCases
    text: str

    @classmethod
    def of(cls, cell: Cell) -> "Exported":
        with running(found := checked(cell)) as runner:
            (choice,), standing = choose(runner, found.failures, found._values)
            candidates = CandidateCases(
                found._space, found._judged, found._values, next(iter(choice.entries))
            )
            return cls(cell, choice, candidates, written(found, runner, [choice], standing))

    def _drawn(self, case: Any, draw: int) -> Any:
        return self.choice.study.reference.inputs(case, FIRST_DRAW + draw)

    def ours(self) -> Test:
        """The file's own code and data, with other kernels put in."""
        file: dict[str, Any] = {"__name__": "exported"}
        exec(self.text, file)

        def probe(name: str, case: Any, arrays: Arrays) -> Probe:
            def fails(kernel: Kernel) -> bool:
                result = kernel(*arrays)
                other = case._replace(outputs=[case.outputs[0]._replace(kernel=lambda *_: result)])
                try:
                    file["verify_case"](other, "kernel", file["STORED"], file["MAKE_TENSOR"]["kernel"])
                except AssertionError:
                    return True
                return False

            return Probe(name, arrays, fails)

        def fails_afresh(entry: Any, draw: int) -> bool:
            inputs, output = self._drawn(entry.case, draw), entry.outputs[""]
            result = self.choice.study.reference.results(inputs).get("")
            sizes = (
                None if result is None else ExpectedOutput(output.tape, inputs, output.dtype).sizes(result)
            )
            return bool(sizes and sizes.over(entry.limits[""]) > 1)

        entries = self.choice.entries.values()
        probes = [
            probe(*item, x.inputs.arrays) for item, x in zip(file["CASES"].items(), entries, strict=True)
        ]
        return Test(probes, [any(fails_afresh(x, draw) for x in entries) for draw in range(FRESH_TESTS)])

    def _rival(self, draws: Callable[[int], dict[str, Arrays]], rtol: float, atol: float) -> Test:
        kernel, expected = on_tensors(self.cell.family.kernel), self._expected()

        def probes(draw: int) -> Iterator[Probe]:
            for name, arrays in draws(draw).items():
                if (meant := expected(*arrays)) is not None:

                    def fails(f: Kernel, x: Arrays = arrays, meant: np.ndarray = meant) -> bool:
                        return not np.allclose(_wide(f(*x)), meant, rtol, atol)

                    yield Probe(name, arrays, fails)

        return Test(list(probes(0)), [any(x.fails(kernel) for x in probes(n)) for n in range(FRESH_TESTS)])

    def _expected(self) -> Callable[..., np.ndarray | None]:
        """As in the other scorecard. It gives None outside the operator's domain."""
        run = self.cell.expected() if self.cell.dtype == np.float64 else on_tensors(self.cell.expected())

        def expected(*arrays: np.ndarray) -> np.ndarray | None:
            try:
                return found if np.isfinite(found := _wide(run(*arrays))).all() else None
            except (RuntimeError, np.linalg.LinAlgError):
                return None

        return expected

    def percentile(self) -> Test:
        cases = list(dict.fromkeys([*self.candidates.anchors(), *self.candidates.shapes()]))
        kernel, expected = on_tensors(self.cell.family.kernel), self._expected()

        def draws(draw: int) -> dict[str, Arrays]:
            return {str(case.sizes): self._drawn(case, draw).arrays for case in cases}

        sound = [x for draw in range(SOUND_RUNS) for x in draws(FRESH_TESTS + draw).values()]
        errors = [np.abs(_wide(kernel(*x)) - y).max() for x in sound if (y := expected(*x)) is not None]
        return self._rival(draws, 0, 1.5 * float(np.percentile(errors, 95)))

    def scaled(self) -> Test:
        def draws(draw: int) -> dict[str, Arrays]:
            arrays = self.cell.draw(np.random.default_rng([SEED, FIRST_DRAW + draw]))
            return {
                f"times {factor}": [
                    x if x.dtype.kind == "i" else (_wide(x) * factor).astype(x.dtype) for x in arrays
                ]
                for factor in (1, 3, 0.01, -1)
            }

        return self._rival(draws, *TORCH[self.cell.dtype.name])


def _wide(x: Any) -> np.ndarray:
    x = read_result(x, None)
    return x.astype(complex if x.dtype.kind == "c" else float)
