"""How far two versions' predictions are apart, if their results are logits."""

import math
from collections.abc import Mapping
from typing import Any

# With more axes, a result that is not labelled as logits is an image or an attention map.
_MOST_AXES = 3


def agreement(pairs: Mapping[str, tuple[Any, Any]]) -> dict[str, Any]:
    """The fields of a `Trace`, from both versions' torch tensor for each label of their results.

    The logits are the result with that name, or else the first of floats. Classes lie along its last axis.
    """
    floats = {k: (x, y) for k, (x, y) in pairs.items() if x.is_floating_point() and x.shape == y.shape}
    named = [pair for label, pair in floats.items() if "logits" in label]
    found = named or [pair for pair in floats.values() if 0 < pair[0].ndim <= _MOST_AXES]
    if not found or found[0][0].shape[-1] < 2 or not found[0][0].numel():
        return {"top1_agreement": math.nan, "kl_divergence": math.nan}
    ours, theirs = (x.double().cpu().log_softmax(-1) for x in found[0])
    # A class that the second version rules out adds nothing.
    terms = (theirs.exp() * (theirs - ours)).masked_fill(theirs.isneginf(), 0)
    same = (ours.argmax(-1) == theirs.argmax(-1)) & ~terms.isnan().any(-1)
    return {
        "top1_agreement": float(same.double().mean()),
        "kl_divergence": float(terms.sum(-1).clamp(min=0).mean()),
    }
