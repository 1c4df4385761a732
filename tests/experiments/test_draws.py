"""Inputs drawn from an example or a draw function."""

import numpy as np
import pytest

import ulpscope as us
from ulpscope._operators.distributions import as_input_shapes, shape_text
from ulpscope._verdict.specs import as_spec
from ulpscope._verdict.trial import Trial

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype("float32")


def draw(inputs, *axes):
    spec = as_spec(None, {}, inputs)
    return spec.draw(spec.cells(*axes)[0], np.random.default_rng(1))


@pytest.mark.parametrize(
    ("example", "shape", "wanted"),
    [
        ([(4, 8), (8,)], (3, 5), [(3, 5), (5,)]),
        ([(4, 8), (8, 6)], (3, 5), [(3, 5), (5, 6)]),
        ([(8, 8), (8,)], (3, 5), [(3, 5), (5,)]),
        ([(1, 8), (8, 1)], (3, 5), [(3, 5), (5, 1)]),
        ([(4, 8), (4, 8)], (7,), [(7,), (7,)]),
        ([(8, 8), (8, 8)], ((2, 3), (3, 4)), [(2, 3), (3, 4)]),
    ],
)
def test_tied_axes_follow(example, shape, wanted):
    assert [x.shape for x in draw(tuple(normal(*each) for each in example), [shape]).arrays] == wanted


def test_shapes_by_name_and_as_text():
    spec = as_spec(None, {}, {"x": normal(4, 8), "w": normal(8, 6), "b": normal(6), "eps": 0.1})
    (cell,) = spec.cells("w=5x2")
    assert shape_text(cell.shape) == "4x5+5x2+2"
    assert list(as_input_shapes("4x5+5x2+2, 3 x 4, (2, 3)+()")) == [cell.shape, (3, 4), ((2, 3), ())]
    inputs = spec.draw(cell, RNG)
    assert (inputs.names, inputs.options) == (("x", "w", "b"), {"eps": 0.1})


def test_values_masks_indices_and_scalars_stay_valid():
    example = (np.abs(normal(6, 10)), np.array([9, 0, 3, 7, -100, 2]), np.tri(6, dtype=bool), 0.1)
    x, labels, mask, eps = draw(example, [(9, 4)], "float16").given
    assert x.dtype == "float16" and x.min() >= 0 and np.unique(x).size > 30
    assert labels.shape == (9,) and set(labels) <= {-100, 0, 1, 2, 3}
    assert (mask == np.tri(9, dtype=bool)).all() and eps == 0.1


@pytest.mark.parametrize(
    ("inputs", "axes", "message"),
    [
        ((normal(2, 8, 8), normal(8, 3, 3)), [[(2, 4, 5)]], "could become 4 or 5"),
        ((normal(8, 4), np.arange(8)), [[(5, 4)]], "Input 1 cannot follow shape 5x4"),
        ((normal(8, 4), normal(4)), [[((1,), (2,), (3,))]], "has 2 inputs"),
        ({"x": normal(4)}, [{"y": (3,)}], "input 'y', which is unknown"),
        (lambda rng: rng.random(3), [[(4,)]], r"draw\(rng, shape\)"),
        (lambda rng, shape: rng.random(shape), [], "give shapes="),
        (None, [], "need inputs="),
    ],
)
def test_what_cannot_be_drawn_is_refused(inputs, axes, message):
    with pytest.raises(us.UlpscopeError, match=message):
        draw(inputs, *axes)


def test_a_draw_function_gets_the_shape_and_dtype():
    (x,) = draw(lambda rng, shape, dtype: rng.random(shape).astype(dtype), "2x3", "float16").arrays
    assert (x == np.random.default_rng(1).random((2, 3)).astype("float16")).all()


def test_a_copy_of_a_module_is_cast_and_differentiated():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.Linear(4, 3)
    spec = as_spec(module, {"grad": True}, torch.randn(2, 4))
    (cell,) = spec.cells([(5, 4)], "float64")
    spec, sides = spec.ready([spec.side(module)], cell)
    inputs = spec.draw(cell, RNG)
    assert [(x.dtype, x.shape) for x in inputs.given] == [(torch.float64, (5, 4)), (torch.float64, (5, 3))]
    assert Trial(spec, sides, inputs).accuracies[0].grade == "sound"
    assert module.weight.dtype == torch.float32
