"""Exports for Paddle's and torch's own test suites, which replace or widen the limits that they are given."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ulpscope._common.errors import UlpscopeError

from . import assertions as code
from .codegen import comment
from .header import bugs_text, claim, comments, header

if TYPE_CHECKING:
    from ulpscope._experiments.tolerance.tolerance import Tolerance

    Tolerances = Sequence[Tolerance]

# The rtol and atol of torch.testing, by dtype. For any other they are zero.
TORCH_DEFAULTS = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (0.016, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
    "complex64": (1.3e-6, 1e-5),
    "complex128": (1e-7, 1e-7),
}
# The rtol that check_output uses whatever it is given, and its least atol. Otherwise they are 1e-5 and 0.
_OPTEST_OUTPUT = {"float16": (1e-3, 1e-3), "bfloat16": (1e-2, 1e-2)}
_OPTEST_GRADIENT = {
    "float64": ", and uses 1e-07 instead for most operators",
    "float16": ", and raises that to 0.001 or more",
    "bfloat16": ", and raises that and atol to 0.01 or more",
}
_OUTPUTS = """def compare(outputs):
    for expected in list(self.outputs.values())[:{count}]:
        outputs.sort(key=lambda x: x.shape != asarray(expected).shape)  # they come without names
        actual = outputs.pop(0)
{body}"""
_SCALARS = """# check_output_customized(compare) does the same, but it raises on a 0-d output.
self.__class__.op_type = self.op_type
for place in self._get_places():
    compare([asarray(x) for x in self.calc_output(place)])"""
_GRADIENTS = """def compare(expected_grads, actual_grads, *args, **kwargs):
    for expected, actual in zip(expected_grads, actual_grads):
{body}

with patch.object(self, "_assert_is_close", compare):
    self.check_grad(
        [{name!r}], list(self.outputs), user_defined_grads=[expected], user_defined_grad_outputs=[dy]
    )"""


def _plain_optest(t: Tolerance) -> list[str]:
    """What OpTest's own comparison would make of these limits."""
    if t._gradients:
        lines = ["It holds for the reference gradient and a dy as measured, not for finite differences."]
        if t.max_relative_error is not None:
            limit = f"max_relative_error={t.max_relative_error!r}{_OPTEST_GRADIENT.get(t.dtype, '')}"
            lines.append(f"Plain check_grad needs {limit}.")
        return lines
    rtol, least = _OPTEST_OUTPUT.get(t.dtype, (1e-5, 0.0))
    plain = t._at(rtol, 0.0 if t.dtype == "float64" else max(t.atol, least))
    if t.exact:
        return [f"Plain check_output would enforce {plain._limits()}, and check no dtype."]
    failed = plain._failed() + plain.fresh_failures
    fails = f"fails {failed:,} of {t._evidence.count + t.fresh_draws:,} draws and " if failed else ""
    hides = [name for name in plain.hidden if name not in t.hidden]
    also = f"also hides {', '.join(hides)}" if hides else "hides no more"
    return [f"Plain check_output would enforce {plain._limits()}, which {fails}{also}."]


def _optest_lines(t: Tolerance, limits: str) -> list[str]:
    if t._gradients and t.op is None:
        raise UlpscopeError(
            "OpTest checks the gradient of an operator, not of a function. Use the numpy export, or name the "
            "operator with op=."
        )
    pairs = code.pairs_of(t)
    if len({x.dtype for x in t._samples[0].outcomes[0].by_path().values()}) > 1:
        raise UlpscopeError("OpTest gives outputs no names, and these differ in dtype. Use the numpy export.")
    pair = pairs[0]._replace(names=("actual", "expected"))
    # OpTest widens a bfloat16 gradient before it compares.
    dtype = [code.numpy_dtype(pair)] if t.exact and not t._gradients else []
    return [code.numpy_shape(pair), *dtype, code.numpy_values(t, pair, limits)]


def paddle(tolerances: Tolerances, left_out: Mapping[str, str]) -> str:
    """Statements for a method of an OpTest. It runs the operator, and these compare the results."""
    first = tolerances[0]
    if len(tolerances) == 1 and not left_out:
        blocks, lines = code.range_table(tolerances), _optest_lines(first, first._limits())
    else:
        blocks = code.lookup(tolerances, _optest_lines, bfloat16="uint16")
        lines = [f"check(actual, expected, *self.inputs.values(){', dy' if first._gradients else ''})"]
    body = textwrap.indent("\n".join(lines), " " * 8)
    if first._gradients:
        blocks.append(_GRADIENTS.format(body=body, name=first._gradients[0].capitalize()))
    else:
        results = (x for t in tolerances for s in t._samples for x in s.outcomes[0].by_path().values())
        call = "self.check_output_customized(compare)" if all(x.ndim for x in results) else _SCALARS
        blocks += [_OUTPUTS.format(count=len(code.pairs_of(first)), body=body), call]
    claims = [[*claim(t), *_plain_optest(t)] for t in tolerances]
    return header(tolerances, left_out, claims) + code.snippet(blocks, "numpy")


def _covering(tolerances: Tolerances) -> list[Tolerance]:
    """Each at the widest limits of its dtype."""
    peers = [[other for other in tolerances if other.dtype == t.dtype] for t in tolerances]
    return [
        t._at(max(each.rtol for each in own), max(each.atol for each in own))
        for t, own in zip(tolerances, peers, strict=True)
    ]


def _explicit(bodies: Mapping[str, Sequence[str]], library: str) -> str:
    """Assertions as comments, under the dtype that each is for."""
    if not bodies:
        return ""
    lines = "\n".join(code.preamble("\n".join(map("\n".join, bodies.values())), library)).splitlines()
    for dtype, body in bodies.items():
        lines += [f"if dtype == {dtype}:", *(f"    {line}" for line in body)] if len(bodies) > 1 else body
    return "".join(comment(f"    {line}") for line in lines if line)


def _with_bugs(t: Tolerance) -> str:
    return f"{t._limits()}, which {bugs_text(t)}" if t.bugs else t._limits()


def opinfo(tolerances: Tolerances, left_out: Mapping[str, str]) -> str:
    """One expression, for a list of decorators. A TestCase takes the larger of it and its default."""
    covering, enforced, claims, explicit = _covering(tolerances), [], [], {}
    for t in covering:
        defaults = [TORCH_DEFAULTS.get(dtype.name, (0.0, 0.0)) for dtype in t._result_dtypes]
        enforced.append(loose := t._at(*map(max, zip((t.rtol, t.atol), *defaults, strict=True))))
        lines = claim(t)
        if loose is not t:
            lines = [f"An override only loosens, so torch enforces {_with_bugs(loose)}."]
        if loose is not t or (t.exact and not t.rtol + t.atol):
            lines.append(f"The assertion below applies {_with_bugs(t)}.")
            if not t.exact or f"torch.{t.dtype}" not in explicit:
                explicit[f"torch.{t.dtype}"] = code.torch_lines(t, t._limits(), tensors=True)
        claims.append(lines)
    table = {t.dtype: f"torch.{t.dtype}: tol(atol={t.atol!r}, rtol={t.rtol!r})" for t in covering}
    scope = comments(["The override applies to any shape. Other dtypes keep torch's defaults."])
    override = f"toleranceOverride({{{', '.join(table[dtype] for dtype in sorted(table))}}})\n"
    return header(enforced, left_out, claims) + scope + _explicit(explicit, "torch") + override


def per_platform(tolerances: Tolerances) -> list[Tolerance]:
    return [own for t in tolerances for own in t.platforms.values() or [t]]


def paddle_dicts(given: Tolerances, left_out: Mapping[str, str]) -> str:
    """RTOL and ATOL by dtype. They add to the dictionaries that the test has."""
    tolerances, places = per_platform(given), defaultdict(list)
    for t in tolerances:
        places[t.machine["platform"], t.machine["architecture"]].append(t)
    # Processors are told apart only where one system was measured on several.
    by_processor = len(places) > len({system for system, _ in places})
    widest = {t.dtype: t for t in _covering(tolerances)}

    def tables(chosen: Tolerances) -> str:
        own = sorted((widest | {t.dtype: t for t in chosen}).items())
        entries = {
            name: ", ".join(f"{d!r}: {getattr(t, name.lower())!r}" for d, t in own)
            for name in ("RTOL", "ATOL")
        }
        return "".join(
            f'{name} = {{**globals().get("{name}", {{}}), {text}}}\n' for name, text in entries.items()
        )

    enforced, branches, body = [], [], tables([])
    for system, processor in sorted(places):
        enforced += (own := _covering(places[system, processor]))
        if tables(own) != body:
            also = f" and platform.machine() == {processor!r}" if by_processor else ""
            branches.append(f"if sys.platform == {system!r}{also}:\n{textwrap.indent(tables(own), '    ')}")
    lines = ["Paste it below the test's own RTOL and ATOL, whose other dtypes stay. It applies to any shape."]
    if branches:
        lines.append("Other platforms get the widest values.")
        imports = "import platform\nimport sys" if by_processor else "import sys"
        body = f"{imports}\n\n{'el'.join(branches)}else:\n{textwrap.indent(body, '    ')}"
    if exact := {
        repr(d): code.numpy_lines(t, "") for d, t in widest.items() if t.exact and not t.rtol + t.atol
    }:
        lines.append(
            "Limits of zero check no dtype, and miss a gap between large integers. The exact test is:"
        )
    ranges = "".join(f"{block}\n" for block in code.range_table(tolerances))
    return f"{header(enforced, left_out)}{comments(lines)}{_explicit(exact, 'numpy')}{body}{ranges}"
