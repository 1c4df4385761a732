"""ulpscope compare."""

import dataclasses
from typing import Any

import click

from ulpscope._common.errors import UlpscopeError
from ulpscope._readers.arrays import source_of
from ulpscope._ui.compare_files import compare_files

from . import output, sides


@click.command()
@click.argument("actual")
@click.argument("expected", required=False)
@click.option("--rtol", type=float, help="Relative tolerance. With no limit, the values must be equal.")
@click.option("--atol", type=float, help="Absolute tolerance.")
@click.option("--max-ulp", type=int, help="A limit in ULP instead.")
@click.option("--dtype", "dtypes", multiple=True, help="What raw bits or text hold. Twice: for each side.")
@click.option("--shape", help="The shape of raw bits or text, such as 2x3.")
@click.option("--as-written", is_flag=True, help="Take printed digits as exact.")
@output.allow_unchecked
@output.options
def compare(actual: str, expected: str | None, dtypes: tuple[str, ...], **given: Any) -> None:
    """Compare two arrays, checkpoints or folders.

    Each is a .npy, .npz, safetensors, torch .pt, ONNX TensorProto .pb, raw .bin, JSON, CSV or text file, a
    folder of them, a printed array, or - for standard input. Named arrays are matched by name. A .pair file
    from pytest --ulpscope stands for both, and brings its test's limit.

    \b
    ulpscope compare gpu.npy cpu.npy --rtol 1e-5 --atol 1e-8
    ulpscope compare ported.safetensors original.pt --html report.html
    ulpscope compare out.bin reference.npy --dtype bfloat16 --shape 8x128
    ulpscope compare "tensor([0.1235, 0.6789])" "array([0.12345678, 0.67])" --atol 1e-3
    """
    out = output.Destinations(given, [actual, expected or ""])
    limits = {name: given[name] for name in ("rtol", "atol", "max_ulp")}
    if pair := sides.pair(actual, expected is not None):
        if dtypes or given["shape"]:
            raise UlpscopeError(f"{actual} names its own dtypes and shapes.")
        if any(limit is not None for limit in limits.values()):
            pair = dataclasses.replace(pair, **limits)
        result, facts = pair._compare(), pair._origin()
    elif expected is None:
        raise UlpscopeError(f"Give a second file to compare {actual} with.")
    elif len(dtypes) > 2 or actual == expected == "-":
        raise UlpscopeError("Give --dtype once or twice, and - for one side at most.")
    else:
        sources = [source_of(actual), source_of(expected)]
        per_side = (dtypes[0], dtypes[-1]) if dtypes else (None, None)
        result = compare_files(sources, per_side, given["shape"], given["as_written"], **limits)
        facts = [("actual", sources[0].name), ("expected", sources[1].name)]
    out.finish([result], facts)
    rest = "the files hold more than was compared" if result.unchecked else ""
    output.leave(not result.ok, result.total > 0, rest, given["allow_unchecked"])
