"""Replays a NumPy function, by handing it arrays that hold both the real values and balls."""

import functools
import sys
import traceback
from collections.abc import Callable, Sequence
from inspect import isfunction
from typing import Any, NoReturn

import numpy as np

from ulpscope._arrays.formats import Array, is_integer
from ulpscope._common.errors import NoReference
from ulpscope._interpreters import exact_arithmetic as forms
from ulpscope._interpreters.exact_arithmetic import Budget, apply, as_balls, exact, wholes
from ulpscope._interpreters.traits import Trait, traits_of
from ulpscope._interpreters.watch import compared

# NumPy's own code for these only moves, adds and multiplies, and so is exact on balls.
_GENERIC = """
reshape ravel transpose swapaxes moveaxis squeeze expand_dims broadcast_to concatenate stack hstack vstack
column_stack split array_split flip roll tile repeat copy diag diagonal tril triu atleast_1d atleast_2d
sliding_window_view einsum dot outer inner tensordot kron trace diff polyval convolve
"""
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min", "logaddexp": "logsumexp"}
_LINALG = ("solve", "inv", "det", "cholesky", "eigvalsh", "svdvals")
_SCANS = {"add": "cumsum", "multiply": "cumprod", "logaddexp": "logcumsumexp"}


def _reduction(name: str) -> Callable[..., Array]:
    return lambda x, axis=None, *, keepdims=False, **kw: exact(name, x, axis=axis, keepdims=keepdims, **kw)


def _scan(name: str) -> Callable[..., Array]:
    return lambda x, axis=None: exact(name, x.ravel() if axis is None else x, axis=axis or 0)


def _norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    if ord not in (None, "fro") and (isinstance(axis, tuple) or (axis is None and x.ndim > 1)):
        raise TypeError("a matrix norm")
    return exact("vector_norm", x, ord=2 if ord in (None, "fro") else ord, axis=axis, keepdims=keepdims)


def _position(largest: bool) -> Callable[..., Array]:
    def form(x: Array, axis: Any = None) -> Array:
        return forms.ranked(x.ravel() if axis is None else x, axis or 0, largest).take(0, axis or 0)

    return form


_FORMS: dict[str, Callable[..., Any]] = {
    **{name: _reduction(name) for name in ("sum", "mean", "prod", "max", "min", "var", "std")},
    **{name: _scan(name) for name in ("cumsum", "cumprod")},
    **{name: functools.partial(exact, name) for name in _LINALG},
    **{name: lambda x, *, axis=-1, name=name: exact(name, x, axis=axis) for name in ("fft", "ifft", "rfft")},
    **{name: lambda x, name=name: exact(name, x) for name in ("i0", "sinc", "angle", "round")},
    "amax": _reduction("max"),
    "amin": _reduction("min"),
    "argmax": _position(True),
    "argmin": _position(False),
    "any": lambda x, *rest, **more: _reduction("max")(apply("ne", x, 0), *rest, **more),
    "all": lambda x, *rest, **more: _reduction("min")(apply("ne", x, 0), *rest, **more),
    "median": lambda x, axis=None: exact("median", x, axis=axis),
    "sort": lambda x, axis=-1: exact("sort", x, axis=axis),
    "norm": _norm,
    "pinv": forms.pseudoinverse,
    "lstsq": forms.least_squares,
    "matrix_power": lambda x, n: exact("matrix_power", x, n=n),
    "clip": forms.clip,
    "where": lambda mask, x, y: np.where(wholes(apply("ne", mask, 0)), as_balls(x), as_balls(y)),
    "take_along_axis": lambda x, indices, axis: np.take_along_axis(x, wholes(indices), axis),
    "real": lambda x: forms.each(lambda z: z.real, as_balls(x)),
    "imag": lambda x: forms.each(lambda z: z.imag, as_balls(x)),
}


def _part(value: Any, name: str) -> Any:
    """The "values" or the "balls" of everything in `value`."""
    if type(value) in (list, tuple):
        return type(value)(_part(item, name) for item in value)
    if isinstance(value, dict):
        return {key: _part(item, name) for key, item in value.items() if name == "values" or key != "dtype"}
    if name == "balls" and isinstance(value, np.ndarray) and not is_integer(value.dtype):
        return as_balls(value, keep_nan=True)
    return getattr(value, name) if isinstance(value, BallArray) else value


def _index(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_index, key))
    return key._settled() if isinstance(key, BallArray) else key


class _Formless:
    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise NoReference("only the first output of numpy.linalg.lstsq has an exact form")


class BallArray(np.lib.mixins.NDArrayOperatorsMixin):
    """The real values beside their balls. It is not an ndarray, so no value can leave the replay unseen."""

    # Setting anything else, such as `real`, has to fail.
    __slots__ = ("balls", "budget", "values")

    def __init__(self, values: Any, balls: Any, budget: Budget) -> None:
        self.values, self.budget = values, budget
        self.balls = balls if isinstance(balls, np.ndarray) and balls.dtype == object else as_balls(balls)
        if self.balls.shape != np.shape(values):
            self.balls = self.balls.reshape(np.shape(values))
        budget.spend(self.balls.size + 20)

    def _new(self, values: Any, balls: Any) -> Any:
        if isinstance(values, list):
            return [self._new(*pair) for pair in zip(values, balls, strict=True)]
        if isinstance(values, tuple):
            # Only the first output has a form.
            return (self._new(values[0], balls), *(_Formless() for _ in values[1:]))
        if getattr(values, "dtype", None) == np.bool_ and not np.isin(wholes(balls), (0, 1)).all():
            balls = forms.held(balls, values.dtype)
        return BallArray(values, balls, self.budget)

    def _settled(self) -> Any:
        if not is_integer(self.values.dtype):
            self._leave()
        if not np.array_equal(wholes(self.balls), self.values):
            raise forms.Unsettled
        return self.values

    def _leave(self, *_: Any, **__: Any) -> NoReturn:
        """Name the library function that the user's code called, if it was one."""
        name = "making a plain array or number, as np.asarray does,"
        for frame, _line in traceback.walk_stack(sys._getframe()):
            if frame.f_code is call_exact.__code__:
                break
            if (home := str(frame.f_globals.get("__name__"))).startswith(("numpy.", "scipy.")):
                own = frame.f_code.co_name
                if isfunction(inner := frame.f_locals.get("f")):  # as in SciPy's decorators
                    home, own = inner.__module__, inner.__name__
                name = f"{home.partition('._')[0]}.{own}"
        raise NoReference(f"{name} has no exact form")

    __array__ = __float__ = __complex__ = _leave

    def __bool__(self) -> bool:
        return bool(self._settled())

    def __index__(self) -> int:
        return int(self._settled())

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, key: Any) -> Any:
        return self._new(self.values[key := _index(key)], self.balls[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.values[key := _index(key)] = real = _part(value, "values")
        balls = forms.cast(as_balls(_part(value, "balls")), np.asarray(real).dtype, self.values.dtype)
        self.balls[key] = balls[()]

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if not copy and self.values.dtype == dtype:
            return self
        return self._new(
            self.values.astype(dtype), forms.cast(self.balls, self.values.dtype, np.dtype(dtype))
        )

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "shape", "ndim", "size", "itemsize"):
            return getattr(self.values, name)
        if name in ("T", "mT"):
            return self._new(getattr(self.values, name), getattr(self.balls, name))
        if name in ("real", "imag"):
            return getattr(np, name)(self)
        if name == "flatten":
            return lambda: np.ravel(self).copy()
        if name in ("reshape", "transpose"):
            return lambda *how: self._new(getattr(self.values, name)(*how), getattr(self.balls, name)(*how))
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("sort", "item", "tolist") or not hasattr(np, name):
            raise NoReference(f"ndarray.{name} has no exact form")
        return functools.partial(getattr(np, name), self)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name, values = func.__name__, func(*_part(args, "values"), **_part(kwargs, "values"))
        if name in ("shape", "ndim", "size", "result_type", "iscomplexobj"):
            return values
        if name in ("real", "imag") and isinstance(values, np.ndarray):
            if values is self.values:
                return self
            values.flags.writeable = False  # its balls are a copy
        to_integers = "dtype" in kwargs and is_integer(np.asarray(values).dtype)
        casts = to_integers and not is_integer(self.values.dtype)
        ordered = "order" in kwargs or (name in ("ravel", "copy") and len(args) > 1)
        narrow = name in ("pinv", "lstsq") and self.values.dtype not in (np.float64, np.complex128)
        if casts or ordered or narrow:
            raise NoReference(f"{func.__module__}.{name} has no exact form for these arguments")
        if name.endswith("_like") and not any(isinstance(x, BallArray) for x in args[1:]):
            return self._new(values, as_balls(values))
        form = func if name in _GENERIC.split() else _FORMS.get(name)
        if Trait.COSTLY in traits_of("numpy", name):
            self.budget.spend(np.size(values) * max(self.balls.shape, default=1))
        try:
            if form and "out" not in kwargs:
                found = form(*_part(args, "balls"), **_part(kwargs, "balls"))
                if name == "angle":
                    found = forms.unless_signs_matter(found, np.asarray(values), [self.values])
                return self._new(values, found)
        except TypeError:
            pass
        limit = " for these arguments" if form else ""
        raise NoReference(f"{func.__module__}.{name} has no exact form{limit}")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        values = getattr(ufunc, method)(*_part(inputs, "values"), **_part(options, "values"))
        balls, options, name = _part(inputs, "balls"), _part(options, "balls"), ufunc.__name__
        name = forms.BOOLEAN.get(name, name) if getattr(values, "dtype", None) == np.bool_ else name
        if method == "reduce" and name in _REDUCTIONS and options.keys() <= {"axis", "keepdims"}:
            found = _reduction(_REDUCTIONS[name])(*balls, **{"axis": 0} | options)
        elif method == "accumulate" and name in _SCANS:
            found = _scan(_SCANS[name])(*balls, options.get("axis", 0))
        elif name == "matmul" and not options:
            self.budget.spend(np.size(values) * np.shape(balls[0])[-1] / 10)
            found = exact("matmul", *balls)
        elif name == "clip" and not options:
            found = forms.clip(*balls)
        elif method == "__call__" and not options and (form := forms.elementwise(name)):
            found = form(*(compared(name, x, self.values.dtype) for x in balls))
            found = forms.held(found, values.dtype) if name == "reciprocal" else found
            found = forms.unless_signs_matter(found, np.asarray(values), _part(inputs, "values"))
        else:
            raise NoReference(f"the ufunc {name} has no exact form")
        result = self._new(values, found)
        if out and isinstance(out[0], BallArray) and isinstance(out[0].values, np.ndarray):
            out[0][...] = result
            return out[0]
        if out and isinstance(out[0], np.ndarray):
            raise NoReference("writing into a plain array has no exact form; make it with np.zeros_like(x)")
        return result


def call_exact(
    function: Callable[..., Any], arguments: list[Any], arrays: Any, balls: Sequence[Array], budget: Budget
) -> Array:
    inputs = [
        given if isinstance(given, int) else BallArray(x.copy(), own.copy(), budget)
        for given, x, own in zip(arguments, arrays, balls, strict=True)
    ]
    try:
        output = function(inputs)
    except ValueError as error:
        raise error.__cause__ if isinstance(error.__cause__, NoReference) else error from None
    if not isinstance(output, BallArray):
        raise NoReference("its result is not made from its inputs by NumPy's array functions")
    return output.balls
