"""Tolerances, checks and exported tests under a declared precision."""

import json
from functools import partial

import numpy as np
import pytest
import torch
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
    truncating = product_of(lambda x: (x.view(torch.int32) & -(2**16)).view(torch.float32))
    source = calibrated(truncating, "bfloat16").export("pytest")
    assert "the kernel fails 3 of its 3 stored cases" in source
    assert failed_cases(source, truncating) == 3
    assert failed_cases(source, product_of(lambda x: x.bfloat16().float())) == 0


def test_an_unknown_recipe_is_not_pinned():
    found = calibrated(product_of(lambda x: (1.3 * x).bfloat16().float() / 1.3), "bfloat16")
    assert not found.recipe
    assert "truncation" not in found.bugs
    assert any("no known recipe of bfloat16 reproduces actual" in note for note in found.notes)
    assert "pins" not in found.export("pytest")


def plain(x, w):
    return x @ w.T


def int8(x, rounding=np.rint):
    scales = np.abs(x).max(-1, keepdims=True) / 127
    return rounding(x / scales) * scales


def drops_a_term(x, w):
    terms = 32 if x.shape[1] == 33 else None
    return int8(x)[:, :terms] @ int8(w)[:, :terms].T


def test_a_check_names_a_fault_of_one_length_and_exports_the_recipe():
    example = tuple(x.numpy() for x in operands(rows=6, terms=16, columns=8))
    sizes = {"x.0": [1], "x.1": [1, 33], "w.0": [1]}
    found = us.check(drops_a_term, plain, example, precision="int8", sizes=sizes, values=[], layouts=[])
    (failure,) = found.failures
    assert "the last of 33 terms is left out" in repr(failure)
    assert set(found.frame[~found.frame["shape"].str.contains("33")].outcome) == {"sound"}
    source = found.export("pytest")
    assert "pins this recipe: x and w in int8 (one scale per row" in source.replace("\n#   ", " ")
    exec(source, pasted := {"__name__": "exported"})

    def passes(function, role="kernel"):
        for case in pasted["CASES"].values():
            outputs = [x._replace(**{role: function}) for x in case.outputs if getattr(x, role)]
            try:
                make_tensor = pasted["MAKE_TENSOR"][role]
                pasted["verify_case"](case._replace(outputs=outputs), role, pasted["STORED"], make_tensor)
            except AssertionError:
                return False
        return True

    assert passes(lambda x, w: plain(int8(x), int8(w)))
    assert not passes(drops_a_term)
    assert not passes(lambda x, w: plain(int8(x), int8(w, np.trunc)))
    assert passes(plain, "reference")
    assert not passes(lambda x, w: 1.001 * plain(x, w), "reference")
