"""Inputs given as a dict, and outputs held in objects."""

import collections
import copy
import dataclasses

import numpy as np
import pytest
import torch

import ulpscope as us
from ulpscope._arrays.convert import outputs_of
from ulpscope._interpreters.promotion import promote
from ulpscope._interpreters.watch import Watch
from ulpscope._operators.lookup import find
from ulpscope._sides.detect import detect_framework
from ulpscope._sides.resolve import resolve
from ulpscope._sides.side import Inputs

A, B = np.random.default_rng(0).uniform(1, 2, (2, 3, 4)).astype("f4")


def ratio(a, b, invert=False, mask=1):
    if mask is not None:
        raise ValueError("the mask was lost")
    return b / a if invert else a / b


def ignoring_the_flag(a, b, invert=False, mask=1):
    return a / b


def test_arrays_and_options_are_told_apart():
    inputs = Inputs.of(collections.UserDict(b=B, invert=True, a=torch.tensor(A), mask=None, axes=(0, 1)))
    for each in (inputs, inputs.copy(), inputs.replaced([B, A])):
        assert (each.names, each.options) == (("b", "a"), {"invert": True, "mask": None, "axes": (0, 1)})
        assert np.array_equal(each.arrays, [B, A]) and isinstance(each.given[1], torch.Tensor)


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("make", [np.asarray, torch.tensor])
def test_references_get_the_keywords(order, make):
    inputs = {name: make({"a": A, "b": B}[name]) for name in order} | {"invert": True, "mask": None}
    verdict = us.diagnose(ignoring_the_flag, ratio, inputs, ratio)
    assert verdict.culprit == "actual"
    case = Inputs.of(inputs)
    side = detect_framework(resolve(ratio, None), case)
    wide = promote(side, case, [x.astype("f8") for x in case.arrays], Watch(side.framework, A.dtype))
    assert np.array_equal(wide, B.astype("f8") / A)


def test_an_environment_gets_the_keywords(bare):
    side = us.on(bare, ratio)
    for invert, expected in ((True, B / A), (False, A / B)):
        outcome = side.run(Inputs.of({"b": B, "a": A, "invert": invert, "mask": None}))
        assert np.array_equal(outcome.value, expected)


def test_options_may_change_between_draws():
    first, second = (Inputs.of({"b": B, "a": A, "invert": flag, "mask": None}) for flag in (True, False))
    side = detect_framework(resolve(ratio, None), first)
    assert np.array_equal(side.run(second).value, A / B)
    assert np.array_equal(detect_framework(side, second).apply([B, A]), A / B)
    with pytest.raises(us.UlpscopeError, match="differ from those of the first draw"):
        side.arguments(second)


def test_each_call_gets_a_copy_of_an_option_that_holds_arrays():
    def step(x, state):
        state["total"] += x
        return state["total"]

    inputs = Inputs.of({"x": torch.tensor(A), "state": {"total": torch.zeros(3, 4)}})
    side = resolve(step, None)
    assert all(np.array_equal(side.run(inputs).value, A) for _ in range(2))


def test_an_exported_test_passes_the_keywords():
    def draw(rng):
        return {"b": rng.uniform(1, 2, 5), "a": rng.uniform(1, 2, 5), "invert": True, "mask": None}

    tolerance = us.calibrate(ratio, "exact", draw, draws=10, fresh_draws=0, portable=False)
    exec(tolerance.export("pytest"), names := {})
    names["test_sides_agree_float64"](*names["CASES"][0])


def test_an_operator_takes_its_inputs_in_any_order():
    assert np.array_equal(Inputs.of({"y": B, "x": A}).for_operator(find("divide")).arrays, [A, B])
    assert Inputs.of({"y": 2.0, "x": A}).for_operator(find("divide")).arrays[1] == 2
    assert us.diagnose(lambda x, y: x / y, "exact", {"y": B, "x": A}, "divide").culprit == "neither"


@pytest.mark.parametrize(
    ("inputs", "op", "message"),
    [
        ({"a": A, "c": B}, None, r"ratio takes \(a, b, invert, mask\) and the dict has \(a, c\)"),
        ({"x": A, "z": B}, "divide", r"divide takes the inputs \(x, y\), but the dict has \(x, z\)"),
        ({"x": A, "axis": 0}, "sum", "Give axis= as a keyword of its own"),
        ({"a": None}, None, "holds no array"),
        ({0: A}, None, "keys must be strings"),
    ],
)
def test_a_dict_that_does_not_fit(inputs, op, message):
    with pytest.raises(us.UlpscopeError, match=message):
        us.diagnose(ratio, "exact", inputs, op)


@dataclasses.dataclass
class Answer:
    value: object
    extra: object = None
    kind: str = "plain"


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes, itself=self)


def test_objects_are_compared_on_their_arrays():
    first, second = (Answer(A, Holder(size=3, layers=[Holder(keys=x)])) for x in (A, B))
    assert [path for path, _ in outputs_of(first)] == [".value", ".extra.layers[0].keys"]
    assert us.compare(first, first).ok and not us.compare(first, second).ok
    assert "only actual has .layers[0].keys" in str(us.compare(first, Answer(A, Holder())))
    assert us.compare((A, Holder()), (A, Holder())).ok


@pytest.mark.parametrize("empty", [Holder(size=3), {"cache": Holder()}, Answer(Holder())])
def test_an_object_without_arrays_is_no_result(empty):
    with pytest.raises(us.UlpscopeError, match="not Holder"):
        us.compare(empty, empty)
    assert us.diagnose(lambda x: empty, lambda x: empty, A).actual.status == "raised"


def test_a_hugging_face_model_with_its_cache():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, n_positions=4, vocab_size=11)
    model = transformers.GPT2LMHeadModel(config).eval()
    other, ids = copy.deepcopy(model), torch.tensor([[1, 5, 2]])
    first, second = model(input_ids=ids), other(input_ids=ids)
    assert us.compare(first, second).ok
    key, cache = list(second.items())[1]
    cache.layers[0].values = cache.layers[0].values * 2
    assert next(iter(us.compare(first, second).outputs)) == f"[{key!r}].layers[0].values"
    verdict = us.diagnose(model, other, transformers.BatchEncoding({"input_ids": ids}))
    assert verdict.culprit == "neither" and len(verdict.outputs) == 3
