import gzip
import io
import json
import mmap
import pickle
import struct
import tracemalloc
import zipfile
from fractions import Fraction

import ml_dtypes
import numpy as np
import onnx
import pandas as pd
import pytest
import safetensors.torch
import torch
from safetensors.numpy import save_file

import ulpscope as us
from ulpscope._arrays.blocks import map_of
from ulpscope._arrays.convert import to_array
from ulpscope._arrays.formats import DTYPES
from ulpscope._common.text import Source
from ulpscope._compare.statistics import fused
from ulpscope._readers import binary, files
from ulpscope._ui.compare_files import compare_files

TABLE = np.array([[1234.5625, -0.25, 3e-05], [np.nan, -np.inf, 0.1 + 0.2]])
CLEAN = "1234.5625,-0.25,3e-05\nnan,-inf,0.30000000000000004\n"


def same(x, y):
    return (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes())


def bits(name, shape=(3, 4)):
    rng = np.random.default_rng(0)
    if name == "bool":
        return rng.random(shape) < 0.5
    return np.frombuffer(rng.bytes(12 * DTYPES[name].itemsize), DTYPES[name]).reshape(shape)


def tensor(x):
    return torch.from_numpy(x.copy().view(np.uint8)).view(getattr(torch, x.dtype.name))


@pytest.fixture
def saved(tmp_path):
    def save(name, data):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return tmp_path / name

    return save


def written(write, *arguments, **keywords):
    write(stream := io.BytesIO(), *arguments, **keywords)
    return stream.getvalue()


def torch_bytes(value, **options):
    return written(lambda stream: torch.save(value, stream, **options))


@pytest.mark.parametrize("name", [name for name in DTYPES if hasattr(torch, name) and "int4" not in name])
def test_every_binary_format_keeps_every_bit(saved, name):
    x = bits(name)
    assert same(us.load(saved("x.npy", written(np.save, x)), dtype=name), x)
    assert same(us.load(saved("x.npz", written(np.savez_compressed, w=x)), dtype=name)["w"], x)
    assert same(us.load(saved("x.bin", x.tobytes()), dtype=name, shape=(3, 4)), x)
    own = {"dtype": name} if name == "uint16" else {}
    assert same(us.load(saved("x.pt", torch_bytes(tensor(x))), **own), x)
    assert same(us.load(saved("x.pb", onnx.numpy_helper.from_array(x).SerializeToString()), **own), x)
    if name != "complex128":
        assert same(us.load(saved("x.safetensors", safetensors.torch.save({"w": tensor(x)})), **own)["w"], x)


def test_layouts_and_names_that_say_nothing(saved):
    x = np.arange(6.0).reshape(2, 3)
    for each in (np.asfortranarray(x), x.astype(">f8")):
        assert same(us.load(saved("dump", written(np.save, each))), x)
    assert us.load(saved("empty.npy", written(np.save, np.zeros((0, 3))))).shape == (0, 3)
    state = {
        "model": {"w": torch.nn.Parameter(torch.tensor(x).t())},
        "epoch": 3,
        "note": "text",
        "all": [torch.ones(1)],
    }
    with pytest.warns(us.UlpscopeWarning, match="note: it is a str"):
        found = us.load(saved("pytorch_model.bin", torch_bytes(state)))
    assert list(found) == ["model.w", "epoch", "all.0"] and same(found["model.w"], x.T)
    like_a_pickle = np.frombuffer(b"\x80\x04\x00\x3f\x00\x00\x00.", np.float32)
    assert same(us.load(saved("x.raw", like_a_pickle.tobytes()), dtype="float32", shape=2), like_a_pickle)


def test_bits_are_never_guessed(saved):
    x = np.array([1.5, -2], ml_dtypes.bfloat16)
    with pytest.raises(us.UlpscopeError, match=r"void\.npy: .*bfloat16.*dtype="):
        us.load(saved("void.npy", written(np.save, x)))
    path = saved("paddle.npy", written(np.save, x.view(np.uint16)))
    with pytest.warns(us.UlpscopeWarning, match="dtype='bfloat16'"):
        assert us.load(path).dtype == np.uint16
    assert same(us.load(path, dtype="bfloat16"), x)
    mixed = us.load(
        saved("m.npz", written(np.savez, w=x, ids=np.arange(2), b=np.ones(2, "f2"))), dtype="bfloat16"
    )
    assert [each.dtype.name for each in mixed.values()] == ["bfloat16", "int64", "float16"]
    with pytest.raises(us.UlpscopeError, match="never casts"):
        us.load(saved("i.npy", written(np.save, np.arange(2, dtype="i4"))), dtype="float32")
    with pytest.raises(us.UlpscopeError, match="values or their bits"):
        us.load("16320 49152\n", dtype="bfloat16")
    assert same(us.load("0x3fc0 0xc000\n", dtype="bfloat16"), x)
    assert same(us.load("array([16320, 49152], dtype=uint16)", dtype="bfloat16"), x)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode("utf-16-be"),
        gzip.compress(CLEAN.encode(), mtime=0),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace(".", ","),
        CLEAN.replace(",", "   "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        ("Größe, run 3\n2026-01-02\n\na,b,c\n" + CLEAN.replace("\n", ",\n\n")).encode("cp1252"),
        "# comment 1 2 3\nOutput of layer 3\n" + CLEAN.replace(",", " "),
        "```csv\n" + CLEAN.replace(",", ", ").replace("-0.25", "−0.25") + "```\n",
        '"a","b","c"\n"1234,5625","-0,25","3E-05"\n"NaN","-Infinity","0,30000000000000004"',
        ",0,1,2\n0,1234.5625,-0.25,3e-05\n1,nan,-inf,0.30000000000000004\n",
        "0x1.34a4p+10 -0x.4p0 3.0D-05\n-nan(ind) -1.#INF00 0.30000000000000004f",
        "| a | b | c |\n|---|---|---|\n| 1234.5625 | -0.25 | 3e-05 |\n| 1.#QNAN | -∞ | 0.30000000000000004 |",
        json.dumps(TABLE.tolist()),
        json.dumps(TABLE.astype(str).tolist()),
        "a,b,c\n-,-,-\n" + CLEAN,
        json.dumps({"shape": [2, 3], "data": [1234.5625, -0.25, 3e-05, "NaN", "-inf", 0.1 + 0.2]}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is no row of the table")
def test_text_as_people_save_it(saved, data):
    assert same(us.load(saved("x.txt", data)), TABLE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0,0125\n1,5\n", "two integers or one number with a decimal comma"),
        ("1,234\t5,678\n2,500\t7\n", "decimals or thousands"),
        ("1.234;5,5\n", "one decimal mark"),
        ('"1,234.5",2\n3,4.5\n', "line 1, column 1.*thousands"),
        ("1.5,,3\n4,5,6\n", "line 1, column 2 is empty"),
        ('1.5\n""\n2.5\n', "line 2, column 1 is empty"),
        ("a,b,c\nn/a,2,3\n4,5,6\n", "line 2, column 1 is 'n/a'"),
        ("a,b,c\nabout 1,2,3\n4,5,6\n", "'about 1' at line 2"),
        ("1,2,3\n4,5\n", "line 2 has 2 values"),
        ("a,b\n1.5,\n2.5,\n", "line 2, column 2 is empty"),
        ("1.2345-100\n0.5\n0.25\n", "'1.2345-100' at line 1"),
        ("******** ********\n1.0 2.0\n", "line 1, column 1"),
        ("1.25e+00\n" * 4 + "3.25", "truncated in its last number"),
        ("5 1\n2 3 4\n", "line 2 has 3 values"),
        ("1 2\n1ı 2\n", "no number"),
        ("array([1], dtype=a)\n", "dtype a is not supported"),
        ("a,b\n", "no rows of numbers"),
        (",a\n7,1.5\n9,2.5\n", "row labels or data"),
        ("9007199254740993 0.5\n", "no float64 holds"),
        ("18446744073709551616 1\n", "does not fit"),
        ("1e999 1\n", "beyond the range"),
        ("[1, null]\n", "null could be NaN"),
        ("[[1, 2], [3]]\n", "differ in length"),
        ('{"a": 1, "a": 2}\n', "same key twice"),
        ('{"shape": [99999999999], "data": [1]}\n', "claims"),
        ("[" * 100_000 + "\n", "nested more than 32"),
        ("tensor(" + "[" * 40 + "\n", "nested more than 32"),
        ("tensor([1., ..., 2.])\n", "leaves elements out"),
        ("array([1.5, 2.5], dty\n", "truncated"),
        ("array([1.5, 2\n", "truncated"),
        ("array([1.5])\narray([2.5])", "several printed arrays"),
        ("array([1.5, __import__('os')])\n", "no number"),
    ],
)
def test_doubtful_text_names_the_doubt(text, cause):
    with pytest.raises(us.UlpscopeError, match=f"pasted text: .*{cause}"):
        us.load(text)


def test_guesses_that_are_made_are_named():
    with pytest.warns(us.UlpscopeWarning, match="decimal comma"):
        assert us.load("1,2\n3,4\n").tolist() == [[1, 2], [3, 4]]
    assert us.load("sep=;\n1,2\n3,4\n").tolist() == [1.2, 3.4]
    with pytest.warns(us.UlpscopeWarning, match="column numbers"):
        assert us.load("0,1\n0.5,1.5\n2.5,3.5\n").tolist() == [[0.5, 1.5], [2.5, 3.5]]
    with pytest.warns(us.UlpscopeWarning, match="header that pandas writes"):
        assert us.load("0\n0.5\n2.5\n").tolist() == [0, 0.5, 2.5]
    with pytest.warns(us.UlpscopeWarning, match="column numbers"):
        assert us.load(pd.Series([0.5, 2.0]).to_csv(index=False)).tolist() == [0.5, 2]
    for separator in ",\t":
        with pytest.warns(us.UlpscopeWarning, match="line 3: it has only separators"):
            us.load(
                pd.DataFrame({"a": [1.5, None, 2], "b": [1.5, None, 3]}).to_csv(index=False, sep=separator)
            )
    with pytest.warns(us.UlpscopeWarning, match="more digits than bfloat16 holds"):
        us.load("0.12573022 0.5\n", dtype="bfloat16")
    frame = pd.DataFrame([[0.5, 1.5], [2.5, 3.5], [4.5, 5.5]])
    for text in (str(frame), frame.to_csv(), frame.to_csv(sep=";", decimal=",")):
        assert us.load(text).tolist() == frame.values.tolist()
    assert us.load("1 2 3 4\n5 6\n", shape="2x3").tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("values", [[2**53 + 1, -(2**63)], [2**64 - 1, 0]])
def test_integers_stay_exact(values):
    for text in (
        f"{values[0]}\n{values[1]}\n",
        json.dumps(values),
        repr(np.array(values, "u8" if min(values) == 0 else "i8")),
    ):
        assert us.load(text).tolist() == values


def test_a_decimal_is_rounded_once():
    # Through float64, this lands on a tie and then goes the wrong way.
    text = "7.038531e-26"
    near = np.float32(float(text))
    candidates = [np.nextafter(near, np.float32(0)), near, np.nextafter(near, np.float32(1))]
    best = min(candidates, key=lambda x: abs(Fraction(float(x)) - Fraction(text)))
    assert us.load(f"{text}\n", dtype="float32")[0] == best != near


def test_what_the_libraries_print(paddle):
    import jax.numpy as jnp

    x = np.array([[1.5, -20.25], [np.inf, np.nan]], np.float32)
    z = np.array([1 + 2j, 10.5 - 22.25j], np.complex64)
    values = [
        x,
        x.astype(">f8"),
        x.astype("f2"),
        x.astype(ml_dtypes.bfloat16),
        z,
        x > 0,
        x[0, 0],
        x[:0],
        np.arange(3),
    ]
    values += [
        torch.tensor(x, requires_grad=True) * 1,
        torch.tensor(x).half(),
        torch.tensor(z),
        torch.tensor(-1.5),
    ]
    values += [
        torch.zeros(0, 3),
        jnp.asarray(x),
        jnp.ones(2, "bfloat16"),
        paddle.to_tensor(x),
        paddle.to_tensor(z),
    ]
    values += [paddle.to_tensor(1.5)]
    for value in values:
        want = to_array(value)
        for text in (repr(value), "\n".join(f"E    {line}" for line in f" ACTUAL: {value!r}".split("\n"))):
            got = us.load(text)
            assert (got.dtype, got.shape) == (want.dtype, want.shape), text
            assert us.compare(np.asarray(got), want).ok, text
    for value in (x, z):
        assert us.compare(np.asarray(us.load(str(value))), value).ok


def test_folders_and_shards(tmp_path):
    (tmp_path / "a" / "deep").mkdir(parents=True)
    np.save(tmp_path / "a" / "deep" / "x.npy", np.ones(2))
    np.savez(tmp_path / "a" / "step.npz", y=np.ones(1))
    (tmp_path / "a" / "z.csv").write_text("1.5\n")
    (tmp_path / "a" / "notes.txt").write_text("Dumped on Monday\n")
    with pytest.warns(us.UlpscopeWarning, match="not read as arrays: notes.txt"):
        assert list(us.load(tmp_path / "a")) == ["deep/x", "step/y", "z"]
    (tmp_path / "a" / "cut.npy").write_bytes(written(np.save, np.ones(9))[:-1])
    with pytest.raises(us.UlpscopeError, match=r"cut\.npy: it is truncated"):
        us.load(tmp_path / "a")
    (tmp_path / "b").mkdir()
    with pytest.raises(us.UlpscopeError, match="holds no array"):
        us.load(tmp_path / "b")
    for i, name in enumerate("vw"):
        safetensors.torch.save_file(
            {name: torch.ones(1)}, tmp_path / "b" / f"model-0000{i}-of-00002.safetensors"
        )
    assert list(us.load(tmp_path / "b")) == ["v", "w"]


class Runs:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def claiming(shape):
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    return written(np.lib.format.write_array_header_1_0, header) + bytes(8)


def zipped(name, data, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, data)
    return stream.getvalue()


def shared_lists():
    value = [torch.ones(1)]
    for _ in range(30):
        value = [value, value]
    return value


def safetensors_with(**entry):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | entry}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(4)


def proto(**fields):
    return onnx.TensorProto(data_type=1, **fields).SerializeToString()


BAD = [
    ("x.npy", lambda _: b"", "empty"),
    ("x.csv", lambda _: b" \n", "empty"),
    ("x.npy", lambda _: written(np.save, np.ones(9))[:-1], "truncated"),
    ("x.npy", lambda _: written(np.save, np.ones(9))[:30], "truncated"),
    ("x.npy", lambda _: written(np.save, np.ones(9)) * 2, "bytes follow its array"),
    ("x.npy", lambda _: claiming((10**13,)), "claims 80,000,000,000,000 bytes, but 8"),
    ("x.npy", lambda _: claiming((0, 10**30)), "impossible shape"),
    ("x.npy", lambda _: b"1,2,3\n", "named .npy"),
    ("x.npy", lambda _: written(np.savez, np.ones(1)), "is a .npz file"),
    ("x.csv", lambda _: written(np.save, np.ones(1)), "is a .npy file"),
    ("x.npy", lambda _: written(np.save, np.array(["a"])), "not numbers"),
    ("x.npy", lambda runs: written(np.save, np.array([runs])), "pickle"),
    ("x.npz", lambda runs: written(np.savez, w=np.array([runs])), "w: .*pickle"),
    ("x.npy", pickle.dumps, "pickle"),
    ("x.pdparams", pickle.dumps, "pickle"),
    ("x.pt", pickle.dumps, "pickle"),
    ("x.txt", lambda runs: pickle.dumps(runs, 0), "no rows of numbers|is no number"),
    ("x.pt", lambda runs: torch_bytes({"w": runs}), "could run code"),
    ("x.pt", lambda _: torch_bytes(torch.ones(1), _use_new_zipfile_serialization=False), "save it again"),
    ("x.pt", lambda _: torch_bytes(torch.ones(99))[:-30], "truncated"),
    ("x.pt", lambda _: torch_bytes(torch.ones(1).expand(10**12)), "expand to more"),
    ("x.pt", lambda _: torch_bytes(shared_lists()), "more than 100,000 arrays"),
    ("x.npz", lambda _: written(np.savez, np.ones(99))[:-30], "truncated"),
    ("x.npz", lambda _: zipped("w.npy", claiming((10**13,))), "claims"),
    ("x.npz", lambda _: zipped("w.npy", bytes(2**21)), "unpacks to more"),
    ("x.npz", lambda _: zipped("word/document.xml", "<a/>"), "no .npy file"),
    ("x.safetensors", lambda _: struct.pack("<Q", 10**15) + b"{}", "claims"),
    ("x.safetensors", lambda _: safetensors_with(shape=[10**12]), "damaged"),
    ("x.safetensors", lambda _: safetensors_with()[:-1], "truncated"),
    ("x.pb", lambda _: proto(dims=[10**12], raw_data=bytes(4)), "truncated"),
    ("x.pb", lambda _: proto(dims=[1], data_location=1), "another file"),
    ("x.pb", lambda _: b"some text", "ONNX TensorProto"),
    ("x.bin", lambda _: bytes(8), "dtype= and shape="),
    ("x.json", lambda _: b"[1, 2", "truncated"),
    ("x.txt", lambda _: bytes(range(1, 256)), "binary data"),
    ("x.txt.gz", lambda _: gzip.compress(b"1 " * 2**20), "MiB of text"),
    ("x.txt.gz", lambda _: gzip.compress(b"1 2 3")[:-5], "truncated"),
]


@pytest.mark.parametrize(("name", "data", "cause"), BAD)
def test_bad_files_name_their_cause_and_run_nothing(saved, tmp_path, monkeypatch, name, data, cause):
    monkeypatch.setattr(binary, "MAX_UNPACKED", 2**20)
    monkeypatch.setattr(files, "MAX_TEXT", 2**20)
    with pytest.raises(us.UlpscopeError, match=f"^Cannot read .*{name}: .*({cause}).*$"):
        us.load(saved(name, data(Runs(tmp_path / "ran"))))
    assert not (tmp_path / "ran").exists()


def test_raw_sizes_are_checked(saved):
    with pytest.raises(us.UlpscopeError, match=r"8 bytes, but float32 of shape \(3,\) takes 12"):
        us.load(saved("x.bin", bytes(8)), dtype="float32", shape=3)
    with pytest.raises(us.UlpscopeError, match="No such file"):
        us.load("tensor(1).npy")


@pytest.mark.parametrize("suffix", [".npy", ".safetensors", ".bin"])
def test_large_files_stay_on_disk(suffix, tmp_path, monkeypatch):
    e = np.linspace(1, 2, 2**22, dtype=np.float32).reshape(-1, 512)
    a = e.copy()
    a[8000, 7] = 5
    save = {
        ".npy": np.save,
        ".safetensors": lambda path, x: save_file({"small": x[:1, :3].astype("f2"), "w": x}, path),
        ".bin": lambda path, x: x.tofile(path),
    }[suffix]
    paths = [tmp_path / f"{name}{suffix}" for name in "ae"]
    for path, x in zip(paths, (a, e), strict=True):
        save(path, x)
    options = {"dtype": "float32", "shape": e.shape} if suffix == ".bin" else {}
    mapped, read = (us.load(paths[0], mmap=choice, **options) for choice in (True, False))
    # Were numba loaded later, its modules would count as memory.
    monkeypatch.setattr(fused, "START_UP", 0)
    assert us.compare(mapped, read).ok
    mapped, read = (x["w"] if isinstance(x, dict) else x for x in (mapped, read))
    assert isinstance(map_of(mapped), mmap.mmap) and not mapped.flags.writeable and map_of(read) is None

    tracemalloc.start()
    try:
        c = compare_files(list(map(Source.of, paths)), [options.get("dtype")] * 2, options.get("shape"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (c.mismatched, c.worst.endswith("[8000, 7]"), peak < a.nbytes) == (1, True, True)

    paths[1].write_bytes(paths[0].read_bytes()[:-10])
    with pytest.raises(us.UlpscopeError, match=r"truncated|bytes"):
        us.load(paths[1], mmap=True, **options)


def test_comparing_keeps_changes_to_a_private_map(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(2**17))
    x = np.load(tmp_path / "x.npy", mmap_mode="c")
    x[5] = 1
    assert [us.compare(x, np.zeros(x.size)).mismatched for _ in range(2)] == [1, 1]


def test_a_mapped_file_in_fortran_order(tmp_path):
    e = np.arange(2200.0 * 1000).reshape(2200, 1000)
    a = np.asfortranarray(e)
    a[1500, 990] = 0
    np.save(tmp_path / "a.npy", a)
    c = us.compare(us.load(tmp_path / "a.npy", mmap=True), e)
    assert (c.mismatched, c.worst) == (1, "0.0 against 1500990.0 at [1500, 990]")
