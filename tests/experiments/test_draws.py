"""Inputs drawn from an example or a draw function."""

import itertools

import numpy as np
import pytest
from helpers.explorer import send, shown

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


def band(rows, columns, low=-99, high=0):
    return np.triu(np.tri(rows, columns, high, dtype=bool), low)


def padded(length):
    return (np.arange(length) < np.array([[length], [length // 2]]))[:, None]


def attending(mask, queries=8, keys=8, size=5):
    return {
        "q": normal(2, queries, size),
        "k": normal(2, keys, size),
        "v": normal(2, keys, size),
        "mask": mask,
    }


MASKS = {
    "causal": lambda n: band(n, n),
    "strictly causal": lambda n: band(n, n, high=-1),
    "window": lambda n: band(n, n, -2),
    "window to both sides": lambda n: band(n, n, -2, 2),
    "padding": padded,
    "causal with padding": lambda n: band(n, n) & padded(n),
    "padded queries and keys": lambda n: padded(n) & padded(n).swapaxes(1, 2),
}
SPELLINGS = {
    "boolean": lambda kept: kept,
    "inverted": lambda kept: ~kept,
    "integer": lambda kept: kept.astype("int64"),
    "ones": lambda kept: kept.astype("float32"),
    **{fill: lambda kept, fill=fill: np.float32(np.where(kept, 0, fill)) for fill in (-np.inf, -1e9, -100)},
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_the_one_that_its_author_would_build(name):
    for (spelling, spell), length in itertools.product(SPELLINGS.items(), (4, 8, 14)):
        found = draw(attending(spell(MASKS[name](8))), [(2, length, 5)]).arrays[3]
        wanted = spell(MASKS[name](length))
        assert found.dtype == wanted.dtype and np.array_equal(found, wanted), (spelling, length)


@pytest.mark.parametrize("corner", [lambda rows, columns: 0, lambda rows, columns: columns - rows])
@pytest.mark.parametrize("width", [3, 99])
def test_a_mask_that_is_not_square_keeps_to_its_corner(corner, width):
    def build(*shape):
        return band(*shape, corner(*shape) - width, corner(*shape))

    for queries, keys in ((1, 9), (3, 11), (7, 7)):
        shapes = [{"q": (2, queries, 5), "k": (2, keys, 5)}]
        assert np.array_equal(draw(attending(build(6, 8), 6), shapes).arrays[3], build(queries, keys))


BLOCKS = np.kron(np.eye(2), np.ones((4, 4))) > 0
SLOPES = np.float32(np.subtract.outer(np.arange(8), np.arange(8)) / -4)


@pytest.mark.parametrize(
    ("example", "shape", "message"),
    [
        (attending(BLOCKS), (2, 12, 5), "pattern"),
        (attending(BLOCKS & band(8, 8)), (2, 12, 5), "pattern"),
        (attending(band(8, 8, -2) | (np.arange(8) < 1)), (2, 12, 5), "pattern"),
        (attending(band(8, 8) & (SLOPES % 0.5 == 0)), (2, 12, 5), "pattern"),
        (attending(np.where(band(8, 8), SLOPES, -np.inf)), (2, 12, 5), "pattern"),
        (attending(np.where(band(8, 8), SLOPES, -1e9)), (2, 12, 5), "pattern"),
        (attending(band(8, 8), size=8), (2, 12, 8), "either corner"),
        (attending(band(6, 8, high=2), 6), (2, 12, 5), "a row of this mask"),
        (attending(np.array([8, 3])), (2, 12, 5), "lengths or offsets"),
        ((normal(8, 4), np.array([0, 3, 8])), (12, 4), "lengths or offsets"),
        ((normal(8, 4), np.array([0, 3, 6])), (5, 4), "rising"),
        ((normal(8, 4), np.array([0, 1, 2, 0, 1, 2, 3, 4])), (12, 4), "rising"),
        ((normal(2, 8, 5), np.arange(8) < [[7], [3]], np.array([7, 3])), (2, 12, 5), "lengths of a padding"),
    ],
)
def test_structure_that_cannot_follow_is_refused_and_otherwise_kept(example, shape, message):
    with pytest.raises(us.UlpscopeError, match=f"cannot follow.*{message}"):
        draw(example, [shape])
    last = [*example.values()][-1] if isinstance(example, dict) else example[-1]
    assert np.array_equal(draw(example).arrays[-1], last)


def test_random_masks_permutations_and_finite_fills_follow():
    rng = np.random.default_rng(2)
    example = (
        normal(16, 16),
        rng.random((16, 16)) < 0.5,
        rng.permutation(16),
        np.float32(~band(16, 16) * -1e9),
    )
    _, mask, order, additive = draw(example, [(24, 24)], "float16").arrays
    assert 0.3 < mask.mean() < 0.7 and sorted(order) == list(range(24))
    assert np.array_equal(additive, ~band(24, 24) * -65504)


def attention(q, k, v, mask):
    scores = q @ k.swapaxes(-1, -2) + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def windowed(q, k, v, mask):
    """It knows its window, as a fused kernel does."""
    return attention(q, k, v, np.where(band(q.shape[-2], k.shape[-2], -2), 0, -np.inf).astype(q.dtype))


def test_a_kernel_that_relies_on_its_mask_is_sound_in_every_shape():
    example, shapes = attending(SPELLINGS[-1e9](band(8, 8, -2))), [(2, 3, 5), (1, 13, 4)]
    frame = us.sweep(attention, [windowed], shapes, inputs=example, draws=2).frame
    assert list(frame.grade) == ["sound"] * 4


@pytest.mark.parametrize(
    ("kernel", "kept", "wanted"),
    [(windowed, band(8, 8, -2), "neither side is at fault"), (attention, BLOCKS, "cannot follow")],
)
def test_the_explorer_keeps_a_mask_or_says_that_it_cannot(kernel, kept, wanted):
    panel = us.explore(kernel, attention, attending(SPELLINGS[-np.inf](kept)), draws=10, fresh_draws=20)
    send(panel, "shapes of q", "2x13x5")
    panel.wait()
    assert wanted in shown(panel) and "2x13x5" in shown(panel) and "different formula" not in shown(panel)
