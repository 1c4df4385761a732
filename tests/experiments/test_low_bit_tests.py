"""Tolerances, checks and exported tests under a declared precision."""

import json
from functools import partial

import pytest
from helpers.low_bit import linear, mxfp4, operands, product_of

import ulpscope as us

KERNEL = product_of(mxfp4)
MISTAKES = {
    "a neighbour's scale": product_of(mxfp4, partial(mxfp4, on_scales=lambda scales: scales.roll(1))),
    "a wrong block size": product_of(mxfp4, partial(mxfp4, block=16)),
    "one scale for all": product_of(lambda x: mxfp4(x, block=x.numel())),
}


def calibrated(kernel, precision):
    def draw(rng):
        return operands(rows=8, terms=64, columns=8, seed=int(rng.integers(2**31)))

    return us.calibrate(kernel, linear, draw, precision=precision, false_alarm=0.1, draws=10, fresh_draws=10)


def failed_cases(source, kernel):
    assert "import ulpscope" not in source
    exec(source, pasted := {})
    pasted["run_actual"], failed = kernel, 0
    for case in pasted["CASES"]:
        try:
            pasted["test_sides_agree_float32"](*case)
        except AssertionError:
            failed += 1
    return failed


@pytest.fixture(scope="module")
def tolerance():
    return calibrated(KERNEL, "mxfp4")


def test_a_tolerance_says_which_mistakes_it_cannot_tell_from_the_format(tolerance):
    assert (tolerance.culprit, tolerance.stopgap) == ("neither", False)
    assert "swapped nibbles" in tolerance.caught
    assert "a wrong block size" in tolerance.hidden
    assert "what mxfp4 costs" in tolerance.objection
    stored = json.loads(tolerance.export("json"))
    assert stored["precision"] == "mxfp4"
    assert "blocks of 32" in stored["recipe"]


@pytest.mark.parametrize("format", ["numpy", "torch", "opinfo", "paddle", "paddle-dicts", "markdown"])
def test_its_snippets_are_no_all_clear(tolerance, format):
    text = tolerance.export(format).lower()
    assert text.startswith(("# not recommended", "**not recommended"))
    assert "precision mxfp4" in text


def test_its_pytest_file_tells_them_apart(tolerance):
    source = tolerance.export("pytest")
    assert "It pins this recipe: x and w in float4_e2m1fn" in source
    assert failed_cases(source, KERNEL) == 0
    assert [failed_cases(source, kernel) for kernel in MISTAKES.values()] == [3, 3, 3]


def test_the_file_for_a_mistaken_kernel_passes_once_that_is_mended():
    source = calibrated(mistaken := MISTAKES["a neighbour's scale"], "mxfp4").export("pytest")
    assert "the kernel fails 3 of its 3 stored cases" in source
    assert (failed_cases(source, mistaken), failed_cases(source, KERNEL)) == (3, 0)


def test_an_unknown_recipe_is_not_pinned():
    found = calibrated(product_of(partial(mxfp4, block=8)), "mxfp4")
    assert not found.recipe
    assert "truncation" not in found.bugs
    assert any("no known recipe of mxfp4 reproduces actual" in note for note in found.notes)
    assert "pins" not in found.export("pytest")
