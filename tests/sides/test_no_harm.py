"""A side is run as its owner runs it, and the owner's state is left as it was."""

import copy
import functools
import random

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import ulpscope as us
from ulpscope._operators.distributions import LIKE_EXAMPLE, Cell
from ulpscope._sides.draws import Example
from ulpscope._sides.side import Inputs

WHOLE = np.random.default_rng(0).standard_normal((8, 24)).astype("f4")
VIEWS = {
    "slice": lambda x: x[1:, 4:12],
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::2, ::3],
    "rows": lambda x: x[2:5],
    "element": lambda x: x[3, 4, ...],
}


def place(x):
    """Its strides and offset in elements, and all of its storage."""
    if torch.is_tensor(x):
        return (
            x.stride(),
            x.storage_offset(),
            torch.tensor([], dtype=x.dtype).set_(x.untyped_storage()).tolist(),
        )
    owner = x
    while owner.base is not None:
        owner = owner.base
    offset = (x.ctypes.data - owner.ctypes.data) // x.itemsize
    return tuple(n // x.itemsize for n in x.strides), offset, owner.ravel().tolist()


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", ["numpy", "torch", "converted", "ml_dtypes"])
def test_a_side_gets_the_given_layout_in_fresh_memory(view, kind):
    whole = torch.tensor(WHOLE) if kind == "torch" else WHOLE.copy()
    whole = whole.astype(ml_dtypes.float8_e5m2) if kind == "ml_dtypes" else whole
    x, seen, before = VIEWS[view](whole), [], whole.tolist()

    def spoiling(x):
        seen.append(place(x))
        x[...] = 0
        return x

    side = us.on("torch", spoiling) if kind == "converted" else us.on("numpy", spoiling)
    if kind == "torch":
        side = us.on("torch", spoiling)
    side(x)
    spoiling(*Inputs.of(x).as_given())
    assert seen == [place(x)] * 2
    assert whole.tolist() == before


def test_a_kernel_that_ignores_the_row_stride_is_blamed():
    def reference(x):
        return x.softmax(-1)

    def kernel(x):
        return reference(x.as_strided(x.shape, (8, 1)))

    x = torch.tensor(WHOLE)[:, :8]
    for grad in (False, True):
        assert us.diagnose(kernel, reference, (x,), op=reference, grad=grad).culprit == "actual"
    assert us.diagnose(kernel, reference, (x.contiguous(),), op=reference).culprit == "neither"


def test_a_case_that_fails_only_by_its_strides_is_not_exported():
    def kernel(x):
        return x.as_strided(x.shape, (2, 1)) * 2

    found = us.behaviour(lambda x: x * 2, [kernel], [(torch.tensor(WHOLE)[:2, :2],)])
    with pytest.raises(us.UlpscopeError, match="strides"):
        found.export()


def test_another_process_gets_the_layout_too():
    def layout(x, y):
        import numpy as np

        return np.array([*x.strides, np.shares_memory(x, y)], "f8")

    assert us.on("local:numpy", layout)(WHOLE[::-1, :4], WHOLE[:, 2:]).tolist() == [-96, 4, 1]


def test_new_values_keep_the_layout_where_they_fit():
    whole = torch.tensor(WHOLE)
    inputs = Inputs.of((whole[:, :8], whole[:, 4:12], whole[0, :8].clone().expand(8, 8)))
    a, b, c = inputs.replaced([2 * x.astype(float) for x in inputs.arrays]).as_given()
    assert (a.stride(), b.storage_offset(), c.stride()) == ((24, 1), 4, (0, 1))
    assert a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    assert torch.equal(a.as_strided((8, 24), (24, 1))[:, 12:], whole[:, 12:].double())

    apart = [np.random.default_rng(i).random((8, 8), "f4") for i in range(3)]
    found = inputs.replaced(apart).as_given()
    assert [x.stride() for x in found] == [(24, 1), (24, 1), (8, 1)]
    np.testing.assert_array_equal(torch.stack(found), apart)

    dense = inputs.dense()
    assert dense.is_dense
    assert all(
        x.is_contiguous() and torch.equal(x, y) for x, y in zip(dense.as_given(), inputs.given, strict=True)
    )


def test_draws_keep_the_layout_of_the_example():
    x, cell = torch.tensor(WHOLE), Cell((8, 8), "bfloat16", LIKE_EXAMPLE, 1.0)
    drawn = Example((x[:, :8], x[0, :8].clone().expand(8, 8))).draw(cell, np.random.default_rng(0))
    assert [each.stride() for each in drawn.as_given()] == [(24, 1), (0, 1)]
    np.testing.assert_array_equal(drawn.as_given()[1].float(), drawn.arrays[1].astype("f4"))


def test_an_input_given_twice_is_one_tensor_and_a_data_set_is_not_copied():
    x = torch.zeros(2**21)[2**20 + 3 :][:5]
    first, second = Inputs.of((x, x)).as_given()
    assert first is second
    assert first.untyped_storage().nbytes() < 2**20
    assert first.storage_offset() % 64 == 3


def test_a_0d_tensor_stays_one():
    seen = set()

    def scaled(x, scale):
        seen.add((type(scale), scale.shape))
        return (x * scale * 1.01).to(x.dtype)

    inputs = torch.tensor(WHOLE), torch.tensor(3.0)
    assert us.diagnose(scaled, torch.mul, inputs, op=torch.mul).culprit == "actual"
    assert seen == {(torch.Tensor, ())}


class Cached(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.linear, self.norm, self.table, self.calls = nn.Linear(24, width), nn.BatchNorm1d(width), None, 0

    def forward(self, x):
        if self.table is None or self.table.dtype != x.dtype:
            self.table = torch.arange(self.linear.out_features).to(x.dtype).cos()
        self.calls += 1
        return self.norm(self.linear(x)) * self.table


class Holder:
    def __init__(self, model):
        self.models = {"main": model}

    def run(self, x):
        return self.models["main"](x)


GLOBAL = []


def through_a_global(x):
    return GLOBAL[-1](x)


@pytest.mark.parametrize(
    "reach",
    [
        lambda model: model,
        lambda model: lambda x: model(x),
        lambda model: functools.partial(Cached.forward, model),
        lambda model: Holder(model).run,
        lambda model: GLOBAL.append(model) or through_a_global,
    ],
)
def test_a_module_is_as_it_was(reach):
    torch.manual_seed(0)
    model, x = Cached(), torch.tensor(WHOLE)
    model(x)
    table, state = model.table, copy.deepcopy(model.state_dict())
    us.assert_accurate(reach(model), (x,))
    assert (model.table is table, model.calls) == (True, 1)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("width", [4, 800], ids=["copied", "rehearsed"])
def test_a_training_step_starts_from_the_same_state_each_time(width):
    torch.manual_seed(0)
    model, x = Cached(width), torch.tensor(WHOLE)
    optimizer, state = (
        torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
        copy.deepcopy(model.state_dict()),
    )

    def step(x):
        model(x).tanh().square().sum().backward()
        optimizer.step()
        return model.linear.weight.detach()

    twin = copy.deepcopy(model)
    twin(x).tanh().square().sum().backward()
    verdict = us.diagnose(step, (twin.linear.weight - 0.1 * twin.linear.weight.grad).detach(), (x,))
    assert "not deterministic" not in str(verdict)
    assert model.table is None
    assert not optimizer.state
    assert all(each.grad is None for each in model.parameters())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:When training")
def test_a_paddle_layer_and_its_random_state_are_as_they_were(paddle):
    layer, x = paddle.nn.BatchNorm1D(24), paddle.to_tensor(WHOLE)
    paddle.seed(1)
    first = paddle.rand([3]).tolist()
    paddle.seed(1)
    us.diagnose(lambda x: layer(x) + 0 * paddle.rand([1]), layer, (x,))
    assert paddle.rand([3]).tolist() == first
    assert not layer._mean.numpy().any()


def test_the_random_state_is_as_it_was_and_a_random_side_still_shows():
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    def noisy(x):
        return x + sum(draws())

    seed()
    first, x = draws(), torch.tensor(WHOLE)
    seed()
    assert "it is random" in str(us.diagnose(noisy, noisy, (x,)))
    with pytest.raises(AssertionError):
        us.assert_accurate(noisy, (x,))
    with pytest.raises(us.UlpscopeError):
        us.calibrate(noisy, lambda x: 1 / 0, lambda rng: torch.randn(4))
    assert draws() == first


def test_two_sides_never_share_a_label():
    for sides in [(lambda x: x + 1, lambda x: 1 + x), (np.exp, np.exp), (np.exp(WHOLE), np.exp(WHOLE))]:
        verdict = us.diagnose(*sides, (WHOLE,), op=np.exp)
        assert verdict.actual.side != verdict.expected.side


def test_mps_is_a_device_of_torch():
    with pytest.raises(us.UlpscopeError, match="For MPS, use torch"):
        us.on("paddle:mps", np.exp)
    outcome = us.on("torch:mps", torch.exp).run(Inputs.of(WHOLE))
    assert outcome.status == ("ok" if torch.backends.mps.is_available() else "unsupported")


def test_code_for_mps_is_interpreted_on_the_cpu():
    from ulpscope._interpreters.devices import with_float64

    side = us.on("torch:mps", lambda x: x.to("mps") + torch.ones(24, device=torch.device("mps", 0)))
    side, inputs = with_float64(side, Inputs.of(WHOLE))
    np.testing.assert_array_equal(side.run(inputs).value, WHOLE + 1)
