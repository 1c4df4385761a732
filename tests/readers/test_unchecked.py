"""Whatever a file or a folder holds is compared, or else named."""

import argparse
import io
import json
import re
import struct
import warnings
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import safetensors.torch
import scipy.io
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import ulpscope as us
from ulpscope._common.text import Source
from ulpscope._readers import bulk, tables
from ulpscope._ui.cli import main
from ulpscope._ui.compare_files import compare_files


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Path(name).mkdir()


def shell(line):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    return result.exit_code, result.output


def compared(first, second):
    sources = [Source("x.txt", data=text.encode()) for text in (first, second)]
    return compare_files(sources, [None, None], None, as_written=True)


@pytest.mark.parametrize(
    "place",
    [
        "dense/__call__/0.npy",
        ".layer.npy",
        ".hidden/x.npy",
        "logits.npy",
        ".cache/x.npy",
        ".github/x.npy",
        "._orig_mod.npy",
    ],
)
def test_no_array_of_a_folder_is_passed_over(place):
    for folder, value in (("a", 1.0), ("b", 2.0)):
        safetensors.torch.save_file({"w": torch.ones(2)}, f"{folder}/model.safetensors")
        Path(folder, place).parent.mkdir(parents=True, exist_ok=True)
        np.save(Path(folder, place), [value])
    status, said = shell("compare a b")
    assert status == 1 and "1 of 3 elements" in said and place[:-4] in said


def test_other_files_are_unchecked_unless_they_are_identical():
    for folder in "ab":
        safetensors.torch.save_file({"w": torch.ones(2)}, f"{folder}/model.safetensors")
        Path(folder, "config.json").write_text('{"eps": 1e-5}')
        Path(folder, "notes.md").write_text("Dumped on Monday")
    status, said = shell("compare a b")
    assert status == 0 and "identical on both sides: config.json, notes.md" in said
    Path("b/config.json").write_text('{"eps": 1e-6}')
    status, said = shell("compare a b")
    assert status == 3 and said.startswith("incomplete: 2 elements") and "in actual, config.json" in said
    assert shell("compare a b --allow-unchecked")[0] == 0
    assert "unchecked: in expected, config.json" in us.investigate("a", "b")._view.value
    assert "config.json" in us.report(us.investigate("a", "b").results, format="markdown")


def test_success_needs_an_element():
    np.save("empty.npy", np.zeros((0, 3)))
    status, said = shell("compare empty.npy empty.npy --allow-unchecked")
    assert status == 3 and "nothing was checked" in said
    assert shell("diagnose empty.npy empty.npy --op exp --inputs empty.npy")[0] == 3


def test_what_tools_leave_in_a_folder_is_passed_over():
    for folder in "ab":
        safetensors.torch.save_file({"w": torch.ones(2)}, f"{folder}/model.safetensors", {"format": "pt"})
    Path("a/._model.safetensors").write_bytes(b"\0\5\x16\7")
    Path("a/.cache/huggingface").mkdir(parents=True)
    Path("a/.cache/huggingface/model.safetensors.lock").touch()
    np.save("a/output_tokens.npy", [4, 5])
    Path("b/output_tokens.json").write_text("[4, 5]")
    status, said = shell("compare a b")
    assert status == 0 and said.startswith("close: 4 elements")


def test_a_checkpoint_in_an_inner_folder_is_one_file_however_it_is_sharded():
    shards = {name: f"model-0000{i}-of-00002.safetensors" for i, name in enumerate("vw", 1)}
    for folder in "ab":
        Path(folder, "unet").mkdir()
    for name, shard in shards.items():
        safetensors.torch.save_file({name: torch.ones(1)}, f"a/unet/{shard}", {"step": "9"})
    Path("a/unet/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    safetensors.torch.save_file({name: torch.ones(1) for name in shards}, "b/unet/model.safetensors")
    assert shell("compare a a")[0] == shell("compare a b --allow-unchecked")[0] == 0


def test_an_entry_that_one_side_holds_unread_is_not_missing():
    in_torch("x.pt", 1.0, np.float64(0.5))
    in_torch("y.pt", 1.0, 0.5)
    for line in ("compare x.pt y.pt", "compare y.pt x.pt"):
        status, said = shell(line)
        assert status == 3 and "in actual, other" in said and "in expected, other" in said


def test_equal_settings_in_a_checkpoint_pass():
    for name in "xy":
        in_torch(f"{name}.pt", 1.0, {"device": torch.device("cpu"), "state": 2**100})
    assert shell("compare x.pt y.pt")[0] == 0


def test_what_is_attached_to_tensors_is_named():
    for name, scale in (("x", 2.0), ("y", 3.0)):
        safetensors.torch.save_file({"w": (w := torch.ones(2))}, f"{name}.safetensors", {"scale": str(scale)})
        w.scale = scale
        torch.save(w, f"{name}.pt")
    for ending in ("safetensors", "pt"):
        status, said = shell(f"compare x.{ending} y.{ending}")
        assert status == 3 and "scale" in said
        assert shell(f"compare x.{ending} x.{ending}")[0] == 0


def test_a_checkpoint_needs_all_its_shards():
    shards = {name: f"model-0000{i}-of-00002.safetensors" for i, name in enumerate("vw", 1)}
    index = "model.safetensors.index.json"
    for folder, value in (("a", 1.0), ("b", 2.0)):
        for name, shard in shards.items():
            safetensors.torch.save_file({name: torch.tensor([value])}, f"{folder}/{shard}")
        Path(folder, index).write_text(json.dumps({"metadata": {"total_size": 8}, "weight_map": shards}))
    Path("a/pytorch_model.bin.index.json").write_text('{"weight_map": {"w": "absent.bin"}}')
    assert shell("compare a a")[0] == shell(f"compare b/{index} b")[0] == 0
    assert "2 of 2 elements outside" in shell(f"compare a/{index} b/{index}")[1]
    safetensors.torch.save_file({"x": torch.ones(1)}, f"a/{shards['w']}")
    assert "its index puts 'w' in model-00002" in shell("compare a a")[1]
    Path("a", shards["w"]).unlink()
    assert shell("compare a a") == (2, "Error: Cannot read a: it holds 1 of the 2 shards of model.\n")
    assert shell(f"compare a/{index} a/{index}")[0] == 2


def in_torch(path, value, other):
    torch.save({"w": torch.tensor([value]), "other": other}, path)


def in_npz(path, value, other):
    np.savez(path, w=[value], other=other)


def in_json(path, value, other):
    Path(path).write_text(json.dumps({"w": [value], "other": other}))


@pytest.mark.parametrize(
    ("ending", "save", "others", "why"),
    [
        ("pt", in_torch, ("cuda", "cpu"), "it is a str"),
        ("pt", in_torch, np.float64([1, 2]), "multiarray.scalar"),
        ("pt", in_torch, np.eye(2), "pickled object"),
        ("pt", in_torch, [argparse.Namespace(lr=1)] * 2, "argparse.Namespace"),
        ("pt", in_torch, torch.zeros(2, 1, dtype=torch.uint8).view(torch.bits8), "bits8"),
        ("npz", in_npz, ("cuda", "cpu"), "not numbers"),
        ("npz", in_npz, ({"lr": 1}, {"lr": 2}), "pickle"),
        ("npz", in_npz, np.zeros((2, 1), "V2"), "bfloat16. Say which with dtype= or --dtype"),
        ("json", in_json, ("1.5 ms", "2.5 ms"), "is no number"),
        ("json", in_json, ([1, None], [2, None]), "null could be"),
    ],
)
def test_an_odd_entry_is_named_and_the_rest_compared(ending, save, others, why):
    for name, value, other in (("x", 1.0, others[0]), ("y", 1.0, others[1]), ("z", 2.0, others[1])):
        save(f"{name}.{ending}", value, other)
    status, said = shell(f"compare x.{ending} y.{ending}")
    assert status == 3 and re.search(f"unchecked: in actual, other: .*{why}", said), said
    assert shell(f"compare x.{ending} z.{ending}")[0] == 1
    with pytest.warns(us.UlpscopeWarning, match="not read as arrays: other"):
        assert list(us.load(f"x.{ending}")) == ["w"]


def test_a_verdict_on_part_of_a_file_is_no_success():
    in_npz("y.npz", -1.0, "text")
    line = "diagnose numpy:negative --op numpy:negative --inputs y.npz"
    assert (shell(line)[0], shell(f"{line} --allow-unchecked")[0]) == (3, 0)


MODEL = onnx.helper.make_model(onnx.helper.make_graph([onnx.helper.make_node("Exp", "x", "y")], "g", [], []))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("name", "write", "what"),
    [
        ("x.pt", lambda to: torch.save(torch.ones(2), to, pickle_protocol=4), "pickle protocol 4"),
        ("x.pt", lambda to: torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(to), "TorchScript"),
        ("x.pt", lambda to: torch.save(torch.nn.Linear(1, 1), to), "pickled object"),
        ("x.pb", lambda to: onnx.save_tensor(onnx.numpy_helper.from_list([np.ones(2)]), to), "sequence"),
        ("x.pb", lambda to: onnx.save_tensor(onnx.numpy_helper.from_optional(np.ones(2)), to), "optional"),
        ("x.pb", lambda to: onnx.save(MODEL, to), "ONNX model"),
        ("x.bin", lambda to: scipy.io.savemat(to, {"x": np.ones(2)}, appendmat=False), "MATLAB"),
        ("x.mat", lambda to: scipy.io.savemat(to, {"x": np.ones(2)}, format="4"), "MATLAB"),
        # The first bytes, as the two formats' specifications give them.
        ("x.dat", lambda to: Path(to).write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(88)), "HDF5"),
        ("x.gguf", lambda to: Path(to).write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 0)), "GGUF"),
    ],
)
def test_a_sound_file_of_another_kind_is_refused_by_name(name, write, what):
    write(name)
    with pytest.raises(us.UlpscopeError, match=what) as caught:
        us.load(name, dtype="float32")
    assert "damaged" not in str(caught.value)


FRAME = pd.DataFrame([[0.5, -1.25, 7.0], [2.5, 3.75, 8.0]])
READINGS = {
    FRAME.rename_axis("epoch").to_csv(): FRAME.values,
    "{{0.5f, -1.25f, 7.f}, {2.5f, 3.75f, 8.f}};": FRAME.values,
    "".join(f"y[{i}][{j}] = {x:f}\n" for (i, j), x in np.ndenumerate(FRAME.values)): FRAME.values,
    " 0.5000 -1.2500  7.0000\n 2.5000  3.7500  8.0000\n[ CUDAFloatType{2,3} ]\n": FRAME.values,
    " 0.5000\n 2.5000\n[ CPUDoubleType{2,1} ]": [[0.5], [2.5]],
    "[rank3]: tensor([[0.5000],\n[rank3]:         [2.5000]], device='cuda:3')": [[0.5], [2.5]],
    "[rank0]: [0.5, 2.5]": [0.5, 2.5],
    "Out[7]: array([0.5, 2.5])": [0.5, 2.5],
    repr(torch.nn.Parameter(torch.tensor([0.5, 2.5]))): [0.5, 2.5],
    "Array([0.5, 2.5], dtype=float32, weak_type=True)": [0.5, 2.5],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", READINGS)
def test_what_programs_print(text):
    assert us.load(f"{text}\n").tolist() == np.asarray(READINGS[text]).tolist()


def test_words_in_hex_are_bits():
    assert us.load("bfc00000\n3E800000\n00000000\n", dtype="float32").tolist() == [-1.5, 0.25, 0]
    assert us.load("3fc0 c000\n", dtype="bfloat16").tolist() == [1.5, -2]
    assert us.load("1000 2000\n", dtype="float16").tolist() == [1000, 2000]
    assert us.load('{"loss": "0.5"}\n') == {"loss": 0.5}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("The weights are: 0.5 2.5\n1.5 3.5\n", "at line 1"),
        ("-2000.2500-3000.7500\n   10.5000   20.5000\n", "at line 1"),
        (repr(np.ma.masked_array([0.5, 1.5], [False, True])), "mask"),
        ("# name: p\n 0.5 1.5\n\n# name: q\n 2.5 3.5\n", "several of Octave's variables"),
        ("y[0] = 0.5\ny[2] = 1.5\n", "every index in order"),
        ("y[0] = 0.5\nz[1] = 1.5\n", "not one array's"),
        ("0.001 *\n 1.5000  2.5000\n[ CPUFloatType{1,2} ]\n", "is no number"),
        ("1e-05 *\n 1.5000\n 2.5000\n[ CPUFloatType{2} ]\n", "is no number"),
        ("epoch,0,1\n10,0.5,1.5\n20,2.5,3.5\n", "row labels or data"),
    ],
)
def test_text_that_would_lose_values_is_refused(text, cause):
    with pytest.raises(us.UlpscopeError, match=cause):
        us.load(text)


def test_skipped_lines_and_doubtful_headers_are_named():
    with pytest.warns(us.UlpscopeWarning, match="line 1: 'norm: 2.5' .*; line 2: 'mean: nan'"):
        assert us.load("norm: 2.5\nmean: nan\n0.5\n1.5\n").tolist() == [0.5, 1.5]
    with pytest.warns(us.UlpscopeWarning, match="line 1 counts as data. If it is column numbers"):
        assert us.load(pd.DataFrame([[4, 5, 6]]).to_csv(index=False)).shape == (2, 3)
    rows = "\n0.5,1.5\n2.5,3.5\n"
    assert "different orders" in compared(f"new,old{rows}", f"old,new{rows}").problems[0]
    renamed = compared(f"x1,x2{rows}", f"y1,y2{rows}")
    assert renamed.ok and not renamed.unchecked and "matched by position" in renamed.notes[0]
    assert str(compared(f"x1,x2{rows}", rows)).startswith("close")
    assert "different orders" in compared(f"# new,old{rows}", f"# old,new{rows}").problems[0]
    assert compared(f"m,m{rows}", f"m,mm{rows}").ok
    Path("a/x.csv").write_text(f"new,old{rows}")
    Path("x.csv").write_text(f"old,new{rows}")
    assert shell("compare a x.csv")[0] == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("bc00\n4000\n", "c400\n4000\n"),
        ("bff0000000000000\n4000000000000000\n", "c010000000000000\n4000000000000000\n"),
        ("(tensor([0.5]), True)", "(tensor([0.5]), False)"),
        # As pandas saves a row of NaN, here at different places.
        ("x,y\n,\n0.5,1.5\n", "x,y\n0.5,1.5\n,\n"),
    ],
)
def test_values_that_are_no_decimals_are_not_dropped(first, second):
    assert len(compared(first, second).unchecked) == 2
    assert not compared(first, first).unchecked


CELLS = st.sampled_from(["0.5", "-12.25", "3", "0", "1", "2.5e-03"])
LINES = [
    "{} {}",
    "{},{}",
    "{}",
    "{};{}",
    "loss: {}",
    "# {} {}",
    "step {} of {}",
    "a,{}",
    "{}{}",
    "x={}",
    "```{}",
]
FORMS = [
    *("", "sum {} tensor([{}, {}]) in {} s", "tensor([{}], scale={})", "array({}, {})", "{{{}, {}}}"),
    *('{{"a": [{}], "b": "{} ms", "c": ["x", {}], "d": {{"dtype": [{}], "data": [{}]}}}}', "y[0] = {}"),
]


@given(
    st.lists(st.sampled_from(LINES), max_size=3),
    st.sampled_from(LINES[:4]),
    st.sampled_from(FORMS),
    st.data(),
)
def test_no_changed_number_passes_without_a_word(before, row, form, data):
    template = "\n".join(
        [*before, form or f"{row}\n{row}", *data.draw(st.lists(st.just(LINES[5]), max_size=1))]
    )
    cells = [data.draw(CELLS) for _ in range(template.count("{}"))]
    for i in range(len(cells)):
        try:
            found = compared(template.format(*cells), template.format(*cells[:i], "77", *cells[i + 1 :]))
        except us.UlpscopeError:
            continue
        assert not found.ok or found.unchecked


def text_of(x, form, **options):
    np.savetxt(text := io.StringIO(), x, form, **options)
    return text.getvalue()


X = np.random.default_rng(0).standard_normal((60, 3))
LONG = text_of(X, "%.17g", delimiter=",")
INTEGERS = text_of(X * 9, "%d")


@pytest.mark.parametrize(
    ("text", "dtype", "is_plain"),
    [
        (LONG + "nan,-inf,0\n\n" + LONG, None, True),
        (LONG + "7.038531e-26,1.00000005960464477539062500001,0\n" + LONG, "float32", True),
        (text_of(X, "%9.4f", header="x y z"), None, True),
        (text_of(X, "%.3e", delimiter="\t", newline="\t\n"), "bfloat16", True),
        (pd.DataFrame(X).to_csv(), None, True),
        (INTEGERS + "9007199254740993 0 0\n" + INTEGERS, None, True),
        (INTEGERS + "0.5 0 0\n" + INTEGERS, None, True),
        (INTEGERS + "300 0 0\n" + INTEGERS, "int8", True),
        (INTEGERS + "1.0 0 0\n0.5 0 0\n" + INTEGERS, "int8", True),
        (LONG + "1e999,0,0\n" + LONG, None, True),
        (LONG + "1,,0\n" + LONG, None, False),
        (LONG + "1,2\n" + LONG, None, False),
        (LONG + "# 1,2,3\n1D0,0x1p0,true\n" + LONG, None, False),
        (pd.DataFrame(X).drop(50).to_csv(), None, False),
    ],
    ids=range(14),
)
def test_a_long_table_reads_as_a_short_one(monkeypatch, text, dtype, is_plain):
    def outcome():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                x = us.load(text, dtype=dtype)
            except us.UlpscopeError as error:
                return str(error)
        return x.dtype, x.shape, x.tobytes(), getattr(x, "printing", None), len(caught)

    whole, odd, read = outcome(), [], bulk.Body.read
    monkeypatch.setattr(tables, "_HEAD", 200)
    monkeypatch.setattr(bulk, "_BLOCK", 300)
    monkeypatch.setattr(bulk, "_SAMPLED", 3)
    monkeypatch.setattr(bulk.Body, "read", lambda *given: odd.append(read(*given)) or odd[-1])
    assert outcome() == whole and (odd == [[]]) == is_plain
