"""Signs that a decomposition leaves open, and conventions that a library documents."""

import numpy as np
import pytest
import scipy.linalg

import ulpscope as us

torch = pytest.importorskip("torch")
F = torch.nn.functional
RNG = np.random.default_rng(0)
DATA = RNG.standard_normal((30, 4)) * [8, 4, 2, 1]


def answer(*arguments, **keywords):
    verdict = us.diagnose(*arguments, **keywords)
    return verdict.culprit, verdict.cause


def excused(words, *arguments, **keywords):
    verdict = us.diagnose(*arguments, **keywords)
    assert any(words in note for note in verdict.notes), verdict
    return verdict.culprit


def left_vectors(x):
    return scipy.linalg.svd(x, full_matrices=False)[0]


def whitened(x):
    values, vectors = np.linalg.eigh(x.T @ x)
    return (x @ vectors / np.sqrt(values))[:, ::-1]


def flipped(x):
    return 3 * whitened(x) * np.array([1, -1, -1, 1], x.dtype)


def scaled(x):
    return 3 * left_vectors(x)


def in_torch(x):
    return -3 * torch.svd(x).U


@pytest.mark.parametrize(("actual", "dtype"), [(flipped, "f4"), (us.on("torch", in_torch), "f8")])
def test_signs_stay_free_downstream(actual, dtype):
    x = DATA.astype(dtype)
    for op in (None, scaled):
        assert answer(actual, scaled, x, op=op) == ("neither", "non_unique")


def test_signs_stay_free_through_a_function_that_is_not_odd():
    def first(x):
        return np.exp(whitened(x)).sum(1)

    def second(x):
        return np.exp(left_vectors(x)).sum(1)

    assert np.abs(first(DATA) - second(DATA)).max() > 0.1
    assert answer(first, second, DATA, op=second) == ("neither", "non_unique")


def test_the_basis_of_a_null_space_is_free():
    def by_svd(x):
        return 2 * scipy.linalg.null_space(x.T)

    def by_qr(x):
        return 2 * np.linalg.qr(x[:, ::-1], "complete")[0][:, 4:]

    assert answer(by_svd, by_qr, DATA[:7], op=by_qr) == ("neither", "non_unique")


@pytest.mark.parametrize(
    "bug",
    [lambda x: 3.01 * whitened(x), lambda x: np.abs(scaled(x)), lambda x: scaled(x) * np.sign(x[:, :1])],
    ids=["scale", "abs", "rows"],
)
def test_a_bug_downstream_of_a_decomposition_is_blamed(bug):
    assert answer(bug, scaled, DATA, op=scaled) == ("actual", "different_formula")


def test_softplus_may_be_linear_past_the_documented_threshold():
    def plain(x):
        return np.logaddexp(x, 0)

    x, early = np.arange(-10.0, 30), us.on("torch", lambda x: F.softplus(x, threshold=15))
    assert excused("threshold=20", "torch", "exact", x, op="softplus") == "neither"
    assert excused("threshold=20", "torch", "exact", x, op="softplus", grad=True) == "neither"
    assert excused("threshold=20", us.on("torch", F.softplus), plain, x, op=plain) == "neither"
    assert answer(early, "exact", x, op="softplus")[0] == "actual"


def test_onnx_may_round_epsilon():
    pytest.importorskip("onnxruntime")
    x = DATA[:4] / 1000
    assert excused("epsilon as float32", "onnxruntime", "torch", x, op="layer_norm") == "neither"
    rounded = us.on("torch", lambda x: F.layer_norm(x, [4], eps=float(np.float32(1e-5))))
    assert answer(rounded, "onnxruntime", x, op="layer_norm")[0] == "actual"


def test_paddle_may_clip_the_product_of_the_norms():
    cosine = pytest.importorskip("paddle").nn.functional.cosine_similarity
    inputs, meant = (DATA[:3] * 1e-6, DATA[3:6] * 1e-6), us.on("torch", F.cosine_similarity)
    assert excused("clips the product", "paddle", "torch", inputs, op="cosine_similarity") == "neither"
    assert excused("clips the product", us.on("paddle", cosine), meant, inputs, op=meant) == "neither"
    wrong_eps = us.on("paddle", lambda x, y: cosine(x, y, eps=1e-6))
    assert answer(wrong_eps, meant, inputs, op=meant)[0] == "actual"


def test_cross_entropy_ignores_its_label():
    x, labels = RNG.standard_normal((4, 101)), np.array([2, -100, 0, 7])

    def indexed(x, labels):
        return (np.log(np.exp(x).sum(1)) - x[np.arange(len(x)), labels]).mean()

    kept = labels >= 0
    assert us.exact("cross_entropy", x, labels).value == pytest.approx(indexed(x[kept], labels[kept]))
    library, inputs = us.on("torch", F.cross_entropy), (x, labels)
    assert excused("label -100", library, "exact", inputs, op="cross_entropy") == "neither"
    assert excused("label -100", library, indexed, inputs, op=indexed) == "undecided"
    assert answer(indexed, library, inputs, op=library)[0] == "actual"
    counts_all = us.on("torch", lambda x, labels: F.cross_entropy(x, labels, reduction="none").mean())
    assert answer(counts_all, "exact", inputs, op="cross_entropy")[0] == "actual"
    pytest.importorskip("paddle")
    assert excused("counts the ignored label", "paddle", "torch", inputs, op="cross_entropy") == "neither"
