"""How far two versions' predictions are apart, if their results are logits."""

import math
from collections.abc import Mapping
from typing import Any

from ulpscope._interpreters.traits import Trait

from .recorder import INPUTS, Row
from .traced_run import TracedRun

# With more axes, a result is an image or an attention map, whose last axis holds no classes.
_MOST_AXES = 3


def _only_moves(row: Row) -> bool:
    return row.is_view or Trait.COPIES in row.traits or row.key.op == "aten._to_copy"


def _ends_in_head(run: TracedRun, classes: int) -> bool:
    """Whether a result comes straight from a log_softmax, or from a projection to a width of its own.

    A hidden state ends in a norm, a sum or an activation, or has the width that it came in with.
    """
    if any(x.is_floating_point() and x.shape[-1:] == (classes,) for x in run.subject.inputs):
        return False
    moved = run.ancestors(run.ends, _only_moves)
    last = {*run.ends, *(parent for index in moved for parent in run.rows[index].parents)} - {INPUTS}
    return any(
        row.shape[-1:] == (classes,) and (Trait.PLAIN_MATMUL in row.traits or "log_softmax" in row.key.op)
        for row in (run.rows[index] for index in last)
    )


def agreement(pairs: Mapping[str, tuple[Any, Any]], run: TracedRun) -> dict[str, Any]:
    """The fields of a `Trace`, from both versions' torch tensor for each label of their results.

    The logits are the result with that name, or else the first of floats. Classes lie along its last axis.
    `run` is one of the versions.
    """
    floats = {k: (x, y) for k, (x, y) in pairs.items() if x.is_floating_point() and x.shape == y.shape}
    named = [pair for label, pair in floats.items() if "logits" in label]
    found = named or [pair for pair in floats.values() if 0 < pair[0].ndim <= _MOST_AXES]
    if not found or found[0][0].shape[-1] < 2 or not found[0][0].numel():
        return {"top1_agreement": math.nan, "kl_divergence": math.nan, "_has_logits": False}
    shape = found[0][0].shape
    ours, theirs = (x.double().cpu().log_softmax(-1) for x in found[0])
    # A class that the second version rules out adds nothing.
    terms = (theirs.exp() * (theirs - ours)).masked_fill(theirs.isneginf(), 0)
    same = (ours.argmax(-1) == theirs.argmax(-1)) & ~terms.isnan().any(-1)
    return {
        "top1_agreement": float(same.double().mean()),
        "kl_divergence": float(terms.sum(-1).clamp(min=0).mean()),
        "_has_logits": len(shape) <= _MOST_AXES and (bool(named) or _ends_in_head(run, shape[-1])),
    }
