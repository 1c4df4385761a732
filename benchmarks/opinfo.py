"""Verdicts on torch's own OpInfo samples: `diagnose(operator, "exact", inputs)` for each operator.

    python benchmarks/opinfo.py [--dtype float32] [--samples 3] [NAME ...]

An operator's samples are its first few, in torch's order and from torch's seed, that hold between 2 and
MOST_ELEMENTS floating-point elements. Every floating-point tensor of a sample is an input.
"""

import argparse
import itertools
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import ulpscope as us

SAMPLES = 3
MOST_ELEMENTS = 5000  # Keeps the whole survey to minutes.
# The worst verdict comes first.
VERDICTS = ("error", "blamed", "undecided", "cleared")
NO_DTYPE, NO_SAMPLE = "no CPU kernel for the dtype", "no sample with floating-point tensors of that size"
RANDOM, BLANK, NO_KERNEL = "random", "uninitialized", "torch itself raises"


@dataclass
class Survey:
    """Operators' names by verdict: on the first sample, and the worst on any sample."""

    first: dict[str, list[str]] = field(default_factory=lambda: {verdict: [] for verdict in VERDICTS})
    worst: dict[str, list[str]] = field(default_factory=lambda: {verdict: [] for verdict in VERDICTS})
    # By the reason why no verdict applies.
    left_out: dict[str, list[str]] = field(default_factory=dict)
    # What was said on an operator's worst sample, unless it was cleared.
    messages: dict[str, str] = field(default_factory=dict)

    def counts(self) -> dict[str, tuple[int, int]]:
        return {verdict: (len(self.first[verdict]), len(self.worst[verdict])) for verdict in VERDICTS}

    def table(self) -> str:
        lines = [
            "| Verdict | First sample | Worst sample | Operators, by worst sample |",
            "|---|--:|--:|---|",
        ]
        for verdict, (first, worst) in reversed(self.counts().items()):
            names = [] if verdict == "cleared" else self.worst[verdict]
            lines.append(f"| {verdict} | {first} | {worst} | {', '.join(f'`{name}`' for name in names)} |")
        for reason, names in self.left_out.items():
            lines.append(f"| left out: {reason} | {len(names)} | {len(names)} | |")
        return "\n".join(lines)


def _is_input(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())


class SampleCall:
    """One sample, as a function of its floating-point tensors."""

    def __init__(self, op: Any, sample: Any) -> None:
        self.op = op
        self.leaves, self.layout = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.inputs = tuple(filter(_is_input, self.leaves))

    def __call__(self, *inputs: Any) -> Any:
        given = iter(inputs)
        leaves = [next(given) if _is_input(leaf) else leaf for leaf in self.leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.layout)
        return self.op(first, *args, **kwargs)


class Draws(TorchDispatchMode):
    """Notices whether any operation draws random numbers."""

    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        self.seen |= not before.equal(torch.get_rng_state())
        return result


def samples_of(op: Any, dtype: Any) -> Iterator[SampleCall]:
    for sample in op.sample_inputs("cpu", dtype):
        call = SampleCall(op, sample)
        if 2 <= sum(x.numel() for x in call.inputs) <= MOST_ELEMENTS:
            yield call


def why_inapplicable(call: SampleCall) -> str:
    if "empty" in call.op.name or call.op.name in ("resize_", "resize_as_"):
        return BLANK
    try:
        with Draws() as draws:
            call(*(x.clone() for x in call.inputs))
    except Exception:
        return NO_KERNEL
    return RANDOM if draws.seen else ""


def judge(call: SampleCall) -> tuple[str, str]:
    """One of VERDICTS, and the message."""
    try:
        verdict = us.diagnose(call, "exact", call.inputs)
    except us.UlpscopeError as error:
        return "error", str(error)
    return {"neither": "cleared", "undecided": "undecided"}.get(verdict.culprit, "blamed"), str(verdict)


def survey(names: Collection[str] = (), dtype: str = "float64", samples: int = SAMPLES) -> Survey:
    """Judge the operators with these full names, such as "nn.functional.pad.reflect", or else all."""
    if unknown := set(names) - {op.full_name for op in op_db}:
        raise ValueError(f"torch's op_db has no operator named {', '.join(sorted(unknown))}")
    found, torch_dtype = Survey(), getattr(torch, dtype)
    for op in op_db:
        if names and op.full_name not in names:
            continue
        if not op.supports_dtype(torch_dtype, "cpu"):
            found.left_out.setdefault(NO_DTYPE, []).append(op.full_name)
            continue
        calls = list(itertools.islice(samples_of(op, torch_dtype), samples))
        reasons = list(map(why_inapplicable, calls))
        results = [judge(call) for call, reason in zip(calls, reasons, strict=True) if not reason]
        if not results:
            found.left_out.setdefault(reasons[0] if reasons else NO_SAMPLE, []).append(op.full_name)
            continue
        worst, message = min(results, key=lambda result: VERDICTS.index(result[0]))
        found.first[results[0][0]].append(op.full_name)
        found.worst[worst].append(op.full_name)
        if worst != "cleared":
            found.messages[op.full_name] = message
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Verdicts on torch's own OpInfo samples.")
    parser.add_argument("names", nargs="*", help="operators' full names (default: all)")
    parser.add_argument("--dtype", default="float64")
    parser.add_argument("--samples", type=int, default=SAMPLES, help="how many for each operator")
    parser.add_argument("--why", action="store_true", help="also print each verdict that is not a clearance")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    result = survey(options.names, options.dtype, options.samples)
    print(result.table())
    for name, text in result.messages.items() if options.why else ():
        print(f"\n{name}\n{text}")
