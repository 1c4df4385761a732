"""Formats of up to 8 bits, each code point against gfloat."""

import functools
import json
import math

import gfloat
import gfloat.formats
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from helpers.explorer import controls, shown
from helpers.shell import cli

import ulpscope as us
from ulpscope._arrays.formats import DTYPES, FLOATS
from ulpscope._compare.pair import Pair, write_pair
from ulpscope._compare.statistics import fused

pytestmark = pytest.mark.filterwarnings("ignore::ulpscope.UlpscopeWarning", "ignore::RuntimeWarning")
needs_fp4 = pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="it needs torch 2.8")
UNBOUNDED = 2**64 - 1


def described(precision, bias, *, has_nz=False, nans=0, is_signed=True):
    """An 8-bit format that gfloat lacks. Those with -0 have infinities too."""
    domain = gfloat.Domain.Extended if has_nz else gfloat.Domain.Finite
    fields = {"bias": bias, "has_nz": has_nz, "num_high_nans": nans, "is_signed": is_signed, "domain": domain}
    return gfloat.FormatInfo("", 8, precision, has_subnormals=True, is_twos_complement=False, **fields)


ORACLES = {
    "float8_e4m3fn": gfloat.formats.format_info_ocp_e4m3,
    "float8_e5m2": gfloat.formats.format_info_ocp_e5m2,
    "float8_e4m3fnuz": described(4, 8),
    "float8_e5m2fnuz": described(3, 16),
    "float8_e4m3b11fnuz": described(4, 11),
    "float8_e4m3": described(4, 7, has_nz=True, nans=7),
    "float8_e3m4": described(5, 3, has_nz=True, nans=15),
    "float8_e5m3fnu": described(4, 15, nans=1, is_signed=False),
    "float8_e8m0fnu": gfloat.formats.format_info_ocp_e8m0,
    "float6_e2m3fn": gfloat.formats.format_info_ocp_e2m3,
    "float6_e3m2fn": gfloat.formats.format_info_ocp_e3m2,
    "float4_e2m1fn": gfloat.formats.format_info_ocp_e2m1,
}
NAMES = [name for name in ORACLES if hasattr(ml_dtypes, name)]
INTEGERS = {"int4": [*range(8), *range(-8, 0)], "uint4": list(range(16))}
every_float = pytest.mark.parametrize("name", NAMES)
every_format = pytest.mark.parametrize("name", [*NAMES, *INTEGERS])


@functools.cache
def code_points(name):
    """As an array of the format, and as the oracle's values."""
    if name in INTEGERS:
        values = INTEGERS[name]
    else:
        values = [gfloat.decode_float(ORACLES[name], code).fval for code in range(2 ** ORACLES[name].k)]
    return np.arange(len(values), dtype=np.uint8).view(DTYPES[name]), np.array(values, float)


def finite_values(name):
    values = code_points(name)[1]
    return np.unique(values[np.isfinite(values)])


def assert_same(got, wanted):
    assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


def test_every_float_of_ml_dtypes_has_a_row_and_an_oracle():
    theirs = {name for name in ml_dtypes.__all__ if name.startswith("float")}
    assert theirs <= set(ORACLES) == {name for name, form in FLOATS.items() if form.bits <= 8}


@every_float
def test_the_row_describes_every_code_point(name):
    form, (array, values) = FLOATS[name], code_points(name)
    np.testing.assert_array_equal(array.astype(float), values)
    zeros, finite = values[values == 0], finite_values(name)
    assert (form.has_inf, form.has_nan) == (np.isinf(values).any(), np.isnan(values).any())
    assert (form.has_zero, form.signed_zero, form.signed) == (zeros.size > 0, zeros.size > 1, finite[0] < 0)
    assert (form.largest, 2.0**form.least, 2**form.bits) == (finite[-1], finite[finite > 0][0], values.size)
    np.testing.assert_array_equal(form.ulp(finite[finite >= 0][:-1]), np.diff(finite[finite >= 0]))


@every_float
def test_rounding_at_every_midpoint(name):
    form, info, values = FLOATS[name], ORACLES[name], finite_values(name)
    beyond = values[-1] + form.ulp(values[-1])
    edges = np.array([*([-beyond] if form.signed else []), *values, beyond])
    middle = (edges[1:] + edges[:-1]) / 2
    x = np.concatenate([edges, middle, np.nextafter(middle, math.inf), np.nextafter(middle, -math.inf)])
    # Without fraction bits, gfloat's even neighbour has an even exponent. torch and ml_dtypes go up.
    mode = gfloat.RoundMode.TiesToAway if info.precision == 1 else gfloat.RoundMode.TiesToEven
    wanted = np.array([gfloat.round_float(info, each, mode, sat=not info.num_nans) for each in x.tolist()])
    got = form.round(x).astype(float)
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))
    inside = np.abs(x) <= form.largest
    assert [form.round_ratio(*v.as_integer_ratio())[0] for v in x[inside].tolist()] == wanted[inside].tolist()


@every_format
def test_the_distance_of_every_pair_is_that_of_their_ranks(name, monkeypatch):
    array, values = code_points(name)
    ranks, kinds = np.searchsorted(finite_values(name), values), np.where(np.isfinite(values), 0, values)
    i, j = np.indices((len(array),) * 2).reshape(2, -1)
    wanted = np.where(np.isfinite(values[i]), np.abs(ranks[i] - ranks[j]), 0).astype(np.uint64)
    wanted[kinds.astype(str)[i] != kinds.astype(str)[j]] = UNBOUNDED
    np.testing.assert_array_equal(us.ulp_distance(array[i], array[j]), wanted)
    i, j, wanted = np.tile(i, 4)[:70_000], np.tile(j, 4)[:70_000], np.tile(wanted, 4)[:70_000]
    for start_up in (math.inf, 0):
        monkeypatch.setattr(fused, "START_UP", start_up)
        found = us.compare(array[i], array[j], max_ulp=3)
        assert (found.mismatched, found.max_ulp) == ((wanted > 3).sum(), wanted[wanted < UNBOUNDED].max())


@every_float
def test_the_short_cut_of_assert_close_counts_across_the_sign_bit(name):
    array, values = code_points(name)
    below = len(array) // 2 - 1
    while not np.isfinite(values[below]):
        below -= 1
    above = next(i for i in range(below + 1, len(array)) if np.isfinite(values[i]))
    steps = int(us.ulp_distance(array[above], array[below]))
    us.assert_close(array[[above]], array[[below]], max_ulp=steps)
    with pytest.raises(AssertionError):
        us.assert_close(array[[above]], array[[below]], max_ulp=steps - 1)


@pytest.mark.parametrize(
    ("name", "value", "outside"),
    [
        ("float4_e2m1fn", 6, [7, math.inf, math.nan]),
        ("float6_e2m3fn", 0, [math.nan, -100]),
        ("float8_e8m0fnu", 2.0**-127, [0, -(2.0**-127), 2.0**-140]),
    ],
)
def test_a_number_that_a_cast_would_clamp_is_not_close(name, value, outside, monkeypatch):
    monkeypatch.setattr(fused, "START_UP", 0)
    for other in outside:
        a, e = np.full(1000, value, float).astype(DTYPES[name]), np.full(1000, other, float)
        assert us.ulp_distance(a, e)[0] == UNBOUNDED
        assert us.compare(a, e, max_ulp=1000).mismatched == 1000


def packed(array, width):
    stream = sum(int(code) << i * width for i, code in enumerate(array.view(np.uint8).ravel()))
    return stream.to_bytes(-(-array.size * width // 8), "little")


@every_format
def test_every_file_keeps_every_code_point(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, values = code_points(name)
    x, width, form = x.reshape(4, -1), len(x).bit_length() - 1, FLOATS.get(name)
    np.save("void.npy", x)
    np.savez("bits.npz", w=x.view(np.uint8))
    assert_same(us.load("void.npy", dtype=name), x)
    assert_same(us.load("bits.npz", dtype=name)["w"], x)
    for array in (x, x[:3, :3]):
        for data in (array.tobytes(), packed(array, width)):
            (tmp_path / "x.bin").write_bytes(data)
            assert_same(us.load("x.bin", dtype=name, shape=array.shape), array)
    (tmp_path / "x.txt").write_text("\n".join(map(repr, values.tolist())))
    np.testing.assert_array_equal(us.load("x.txt", dtype=name).astype(float), values)
    assert cli("compare", "void.npy", "x.txt", "--dtype", name, "--shape", f"4,{x.shape[1]}").exit_code == 0
    write_pair(tmp_path / "x.pair", Pair(x, x[::-1], 0, 0, "test"))
    assert_same(us.load("x.pair").expected, x[::-1])
    if hasattr(onnx.TensorProto, form.onnx if form else name.upper()):
        onnx.save_tensor(onnx.numpy_helper.from_array(x[:3, :3].copy()), "x.pb")
        assert_same(us.load("x.pb"), x[:3, :3])
    if form and form.safetensors:
        data = packed(x, width)
        entry = {"dtype": form.safetensors, "shape": x.shape, "data_offsets": [0, len(data)]}
        header = json.dumps({"w": entry}).encode()
        (tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
        assert_same(us.load("x.safetensors")["w"], x)


def test_what_a_format_cannot_hold_is_refused(tmp_path):
    for name, text in [
        ("float4_e2m1fn", "7.5"),
        ("float4_e2m1fn", "nan"),
        ("float8_e8m0fnu", "0.0"),
        ("int4", "8"),
    ]:
        (tmp_path / "x.txt").write_text(f"1.0 {text}")
        with pytest.raises(us.UlpscopeError, match=r"beyond the range|does not fit"):
            us.load(tmp_path / "x.txt", dtype=name)
    with pytest.raises(us.UlpscopeError, match="beyond the range"):
        us.compare([100.0], [6.0], dtype="float4_e2m1fn")
    for name in ("float4_e2m1fn", "int4"):
        with pytest.raises(us.UlpscopeError, match="look packed"):
            us.compare(np.uint8([0x21]), np.uint8([0x31]), dtype=name)
    assert us.ulp_distance(np.int8([-8]), np.uint8([7]), dtype="int4") == 15


@every_format
def test_as_the_input_and_the_result_of_diagnose(name):
    x = np.random.default_rng(0).uniform(0.6, 3, (4, 16)).astype("f4")

    def mean(q):
        return q.astype("f4").sum(1) / 16

    def encode(x):
        return (x * 2).astype(DTYPES[name])

    low = x.astype(DTYPES[name])
    if name in ("float4_e2m1fn", "int4"):
        low = jnp.asarray(low)
    assert us.diagnose(mean, "exact", (low,)).culprit == "neither"
    assert us.diagnose(lambda q: mean(q) * 1.001, "exact", (low,), op=mean).culprit == "actual"
    assert us.diagnose(encode, "exact", (x,)).culprit == "neither"


@needs_fp4
def test_packed_fp4_doubles_the_axis_along_which_it_is_packed(tmp_path):
    codes = code_points("float4_e2m1fn")[0].reshape(2, 8)
    x = (
        torch.frombuffer(bytearray(packed(codes, 4)), dtype=torch.uint8)
        .view(2, 4)
        .view(torch.float4_e2m1fn_x2)
    )
    assert us.compare(x, codes).ok and us.compare(x.t(), codes.T).ok
    safetensors.torch.save_file({"w": x}, tmp_path / "x.safetensors")
    torch.save(x, tmp_path / "x.pt")
    assert_same(us.load(tmp_path / "x.safetensors")["w"], codes)
    assert_same(us.load(tmp_path / "x.pt"), codes)
    as_bytes = us.on("torch", lambda p: p.view(torch.uint8))
    assert as_bytes(codes).numpy().tobytes() == packed(codes, 4)
    assert as_bytes(x.t()).T.numpy().tobytes() == packed(codes, 4)


@needs_fp4
def test_a_side_decodes_packed_codes_and_their_scales_itself():
    table = torch.tensor(code_points("float4_e2m1fn")[1], dtype=torch.float32)

    def product(codes, scales, x, shifts=(0, 4), as_bits=False):
        assert (codes.dtype, scales.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
        pairs = torch.stack([codes.view(torch.uint8).long() >> shift & 15 for shift in shifts], -1)
        factors = 2 ** (scales.view(torch.uint8).float() - 127) if as_bits else scales.float()
        return (table[pairs].view(len(pairs), -1, 32) * factors[..., None]).flatten(1) @ x

    torch.manual_seed(0)
    codes = torch.randint(256, (8, 32), dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    scales = torch.randint(124, 130, (8, 2), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    inputs, by_bits = (codes, scales, torch.randn(64, 4)), functools.partial(product, as_bits=True)
    assert us.diagnose(by_bits, product, inputs).culprit == "neither"
    for faulty in (functools.partial(product, shifts=(4, 0)), lambda *x: product(*x) * 1.001):
        assert us.diagnose(faulty, product, inputs, op=by_bits).culprit == "actual"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scaled_mm_is_its_dequantised_product(dtype):
    def reference(a, b, scale_a, scale_b):
        return (a.float() * scale_a) @ (b.float() * scale_b)

    def kernel(a, b, scale_a, scale_b):
        return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=dtype)

    torch.manual_seed(0)
    a, b = ((torch.randn(n, 64) * 100).to(torch.float8_e4m3fn) for n in (16, 32))
    inputs = a, b.t(), torch.tensor(0.0093), torch.tensor(0.0087)
    assert us.diagnose(kernel, reference, inputs).culprit == "neither"
    verdict = us.diagnose(lambda a, b, scale, _: kernel(a, b, scale, scale), reference, inputs, op=reference)
    assert verdict.culprit == "actual" and "scale" in str(verdict)


def test_the_panels_offer_and_show_the_formats(tmp_path):
    panel = us.explore(
        "add", sides=["numpy", "exact"], shapes=[(4,)], dtypes=["float4_e2m1fn"], draws=10, fresh_draws=10
    )
    assert "float4_e2m1fn" in shown(panel) and set(ORACLES) < set(controls(panel)["dtypes"].options)
    panel.close()
    x = code_points("float8_e8m0fnu")[0].reshape(16, 16)
    write_pair(tmp_path / "x.pair", Pair(x, x[::-1], 0.1, 0, "test"))
    view = us.explore(tmp_path / "x.pair")
    assert "256 of 256" in view._summary.value and view._figure.value
