"""ulpscope diagnose."""

import dataclasses
import functools
from typing import Any, NoReturn

import click
import numpy as np
from click.core import ParameterSource

from ulpscope._common.errors import UlpscopeError, whole_number
from ulpscope._common.result import Result, count, printable
from ulpscope._common.text import Source
from ulpscope._experiments.export.snippets import FORMATS
from ulpscope._experiments.paddleapitest import diagnose_cases
from ulpscope._experiments.sweep import check_cells
from ulpscope._experiments.tolerance.calibrate import calibrate
from ulpscope._operators.distributions import Cell, shape_text
from ulpscope._operators.lookup import find
from ulpscope._operators.operator import Operator
from ulpscope._readers.arrays import by_name
from ulpscope._references.enclosed import MAX_WORK
from ulpscope._sides.resolve import named_by_files
from ulpscope._verdict.diagnose import diagnose as judge
from ulpscope._verdict.operator_spec import OperatorSpec

from . import options, output, sides

# With --sample only the sides meet the whole of a random input, which still has to fit in memory.
_MOST_DRAWN = 30 * MAX_WORK
_WITH_CASES = {"cases", "device", "draws", "seed", "as_json", "html", "markdown", "overwrite"}


def _from_files(op: Any, given: dict[str, Any]) -> tuple[tuple[Any, ...], str]:
    """The inputs and their description. Arrays named as the operator's inputs are put in its order."""
    wanted, arrays = list(getattr(op, "inputs", ())), []
    for name in given["inputs"]:
        found = by_name(sides.arrays(name, given["dtype"], given["shape"]))
        keys = wanted if sorted(wanted) == sorted(found) else found
        arrays += [(f"{name}[{key}]" if key else name, found[key]) for key in keys]
    roles = [f"{role} = " for role in wanted] if len(wanted) == len(arrays) else [""] * len(arrays)
    described = (f"{role}{name:.200}" for role, (name, _) in zip(roles, arrays, strict=True))
    return tuple(x for _, x in arrays), ", ".join(described)


def _random(op: Operator, given: dict[str, Any]) -> tuple[Cell, str]:
    cell, *others = OperatorSpec(op).cells(
        given["shape"], given["dtype"], given["distribution"], given["scale"]
    )
    if others and given["shape"]:
        raise UlpscopeError("Give one shape, such as 5x5. `ulpscope sweep` takes several.")
    check_cells(op, [cell], _MOST_DRAWN if given["sample"] else MAX_WORK)
    kind = f"{cell.dtype} {shape_text(cell.shape)}, {cell.distribution} times {cell.scale:g}"
    return cell, f"{kind}, seed {whole_number('seed', given['seed'])}"


def _cases(given: dict[str, Any]) -> NoReturn:
    """Run PaddleAPITest's cases. One is checked if it ran and has a decided verdict."""
    shown = output.Destinations(given, [given["cases"]])
    with output.quiet():
        found = diagnose_cases(given["cases"], seed=given["seed"], device=given["device"], **_effort(given))
    facts = [("cases", given["cases"][:200]), ("seed", str(given["seed"]))]
    shown.finish([found], facts, found.to_dict()["cases"])
    verdicts, at_fault = [case.verdict for case in found if case.verdict], ("actual", "expected", "both")
    failed = any(each.culprit in at_fault or each.actual.status != "ok" for each in verdicts)
    cleared = sum(each.culprit == "neither" for each in verdicts)
    rest = f"{len(found) - cleared:,} of {count(len(found), 'case')} did not run, or stayed undecided"
    output.leave(failed, cleared > 0, rest if cleared < len(found) else "", allowed=True)


def _definition(op: str | None, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The operator or function that --op names, and the keywords that are left for `diagnose`."""
    params = options.keywords(given)
    if not op or ":" in op:
        return sides.side(op) if op else None, params
    # An operator stands for one gradient at most.
    left = {"grad": params.pop("grad")} if params.get("grad") == "all" else {}
    return find(op, params), left


def _effort(given: dict[str, Any]) -> dict[str, Any]:
    return {} if given["draws"] is None else {"draws": given["draws"]}


@click.command()
@click.argument("actual", required=False)
@click.argument("expected", default="exact")
@click.option("--op", help="An operator of the catalogue, or a function that says what is meant.")
@options.repeatable("--inputs", "--input", metavar="FILE", help="Once per input, or one .npz of all.")
@click.option("--shape", help="Of random inputs, or of raw files.  [default: the operator's]")
@click.option("--dtype", help="Of random inputs, or of raw bits.  [default: float64]")
@click.option("--distribution", default="uniform", show_default=True)
@click.option("--scale", default=1.0, show_default=True)
@click.option("--seed", default=0, show_default=True)
@options.parameters
@options.precision
@click.option("--sample", type=int, metavar="N", help="Judge about N results, where all would take too long.")
@click.option("--export", type=click.Choice(FORMATS), help="Also measure a tolerance, and print it so.")
@click.option("--cases", metavar="FILE", help="Run PaddleAPITest's cases instead, from a list or a log.")
@click.option("--device", default="cpu", show_default=True, help="For --cases.")
@click.option("--draws", type=int, help="Inputs that a tolerance is fitted on.")
@output.allow_unchecked
@output.options
def diagnose(actual: str | None, expected: str, op: str | None, **given: Any) -> None:
    """Say which side is wrong, and why.

    A side is a backend such as torch or paddle:cuda, an environment, exact, a file with a result or a
    recording, or a function as MODULE:NAME or FILE.py:NAME. EXPECTED defaults to exact, and a .pair file
    from pytest --ulpscope stands for both. The exit status is 1 unless neither side is at fault.

    \b
    ulpscope diagnose torch scipy --op matrix_exp --shape 5x5
    ulpscope diagnose torch numpy --op sum --shape 1000 --dtype float32 --export numpy
    ulpscope diagnose gpu.npy cpu.npy --op matmul --inputs a.npy --inputs b.npy --html verdict.html
    ulpscope diagnose kernels.py:my_softmax torch --op softmax --shape 4x512 --dtype bfloat16
    ulpscope diagnose --cases configs.txt
    """
    context = click.get_current_context()
    named = {name for name in context.params if context.get_parameter_source(name) != ParameterSource.DEFAULT}
    if given["cases"] is not None:
        if stray := ", ".join(sorted(named - _WITH_CASES)):
            raise UlpscopeError(f"--cases takes all from its lines, so {stray} cannot be given.")
        _cases(given)
    if "device" in named:
        raise UlpscopeError("--device is for --cases. Name a side's device as in torch:cuda.")
    if actual is None:
        raise UlpscopeError("Name a side, as in: ulpscope diagnose torch scipy --op matrix_exp")
    if given["export"] and given["grad"] == "all":
        raise UlpscopeError("A tolerance is for one gradient. With --export, give --grad an input's name.")
    shown = output.Destinations(given, sides.paths([actual, expected, op or "", *given["inputs"]]))
    with output.quiet():
        meant, params = _definition(op, given)
        if saved := sides.pair(actual, "expected" in named):
            pair = [saved.actual, saved.expected]
        else:
            pair = [sides.side(text, given["dtype"]) for text in (actual, expected)]
        finished = any(isinstance(side, dict | np.ndarray) for side in pair)
        if given["export"] and (given["inputs"] or finished):
            raise UlpscopeError(
                "A tolerance needs sides that can run on many random inputs, as in: ulpscope diagnose torch "
                "numpy --op matmul --shape 8x64 --dtype float32 --export numpy. For a function and an "
                "example, ulpscope check --pytest FILE saves a test."
            )
        if given["inputs"]:
            arrays, described = _from_files(meant, given)
        elif finished or not isinstance(meant, Operator):
            raise UlpscopeError("Give --inputs. Random ones need --op NAME, and sides that can run on them.")
        else:
            cell, described = _random(meant, given)
            arrays = cell.inputs(meant, cell.rng(given["seed"], 0))
        if isinstance(meant, Operator):
            op = ", ".join([meant.name, *(f"{name}={value!r}" for name, value in meant.params.items())])
        assumed = [("inputs", described), ("operator", op)] if op else [("inputs", described)]
        assumed += [("gradient", params["grad"])] if "grad" in params else []
        sample = {} if given["sample"] is None else {"sample": given["sample"]}
        declared = {"precision": given["precision"]} if given["precision"] else {}
        assumed += declared.items()
        files = [actual, actual if saved else expected]
        first, second = named_by_files(pair, [Source.of(each).name for each in files])
        verdict = judge(first, second, arrays, meant, **params, **sample, **declared)
        results: list[Result] = [verdict]
        data, code = verdict.to_dict(), ""
        if given["export"]:
            draw = functools.partial(cell.inputs, meant)
            tolerance = calibrate(
                pair[0], pair[1], draw, meant, seed=given["seed"], **_effort(given), **declared
            )
            drawn: dict[str, Any] = {"distributions": (cell.distribution,), "scales": (cell.drawn_scale,)}
            results.append(tolerance := dataclasses.replace(tolerance, **drawn))
            code = tolerance.export(given["export"])
            data |= {"tolerance": tolerance.to_dict(), "export": code}
    facts = [("actual", files[0]), ("expected", files[1]), *assumed]
    footer = printable("; ".join(f"{name}: {text}" for name, text in assumed))
    shown.finish(results, facts, data, f"({footer})\n\n{code}")
    checked = not any(isinstance(side, np.ndarray) and side.size == 0 for side in pair)
    output.leave(verdict.culprit != "neither", checked, allowed=given["allow_unchecked"])
