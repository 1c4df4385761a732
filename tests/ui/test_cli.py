import json
import re
import shlex

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from helpers.shell import failure

import ulpscope as us
from ulpscope._compare.pair import write_pair
from ulpscope._ui.cli import main

KERNELS = """
import torch

print("importing")

def my_softmax(x):
    return torch.softmax(x, -1)

def crude_exp(x):
    return torch.exp(x.half()).to(x.dtype)

def product(x, y):
    return torch.mul(x, y)

def half_detached(x, y):
    return torch.mul(x, (y + y.detach()) / 2)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command line among the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    a, b = rng.random((8, 16), np.float32), rng.random((16, 128), np.float32)
    for name, x in {
        "a": a,
        "b": b,
        "cpu": a @ b,
        "gpu": a.astype("f2").astype("f4") @ b,
        "reference": a @ b,
    }.items():
        np.save(name, x)
    (a @ b).astype(ml_dtypes.bfloat16).tofile("out.bin")
    weights = {name: torch.ones(4) for name in ("same", "near", "far", "broken")}
    torch.save(weights | {"dropped": torch.ones(1)}, "original.pt")
    factors = {"same": 1, "near": 1.0001, "far": 1.5, "broken": torch.nan, "added": 1}
    safetensors.torch.save_file(
        {name: torch.ones(4) * k for name, k in factors.items()}, "ported.safetensors"
    )
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "configs.txt").write_text("# two\npaddle.ones(list[2], )\npaddle.abs(\n")
    (tmp_path / "ci.log").write_text(failure([1, 2], [1, 3]) + failure([1], [0]))
    return lambda line, **options: CliRunner().invoke(
        main, shlex.split(line), catch_exceptions=False, **options
    )


def examples():
    for name in ("compare", "diagnose", "sweep", "triage"):
        yield from re.findall(r"^ *ulpscope (.*)", main.commands[name].help, re.M)


@pytest.mark.parametrize("line", list(examples()))
def test_the_examples_in_the_help_run(run, line):
    result = run(line)
    # No line of configs.txt can run, so that the test needs no Paddle.
    assert result.exit_code in ((3,) if "--cases" in line else (0, 1)), result.output
    assert re.search("close|at fault|largest error|2 cases", result.stdout)


def test_compare_gives_the_figures_and_the_status(run):
    result = run("compare gpu.npy cpu.npy --rtol 1e-5 --json")
    assert result.exit_code == 1
    assert (
        json.loads(result.stdout) == us.compare(np.load("gpu.npy"), np.load("cpu.npy"), rtol=1e-5).to_dict()
    )
    assert run("compare gpu.npy cpu.npy --rtol 1e-3").exit_code == 0
    assert run("compare out.bin cpu.npy --dtype bfloat16 --shape 8,128 --max-ulp 0").exit_code == 0
    assert "can be given a shape" in run("compare out.bin cpu.npy --dtype bfloat16").stdout
    np.load("cpu.npy").tofile("wide.bin")
    assert run("compare out.bin wide.bin --dtype bfloat16 --dtype float32 --rtol 0.004").exit_code == 0
    np.savez("one.npz", np.load("a.npy"))
    assert run("compare one.npz a.npy").exit_code == 0


def test_advice_names_commands_and_names_from_files_are_left_alone(run):
    np.savez("p.npz", **{"diagnose() says": [1.0], "b": [1.0]})
    np.savez("q.npz", **{"diagnose() says": [2.0], "b": [1.0]})
    *evidence, advice = run("compare p.npz q.npz").stdout.splitlines()
    assert advice.startswith("With the inputs, `ulpscope diagnose ACTUAL EXPECTED ")
    assert not any("ulpscope diagnose" in line for line in evidence)
    error = run("compare 'ask to overwrite dtype=.npy' a.npy").stderr
    assert error == "Error: Cannot read ask to overwrite dtype=.npy: No such file or directory.\n"


def test_checkpoints_are_matched_by_name_and_ranked(run):
    result = run("compare ported.safetensors original.pt --rtol 1e-3")
    assert "only actual has 'added'; only expected has 'dropped'" in result.stdout and result.exit_code == 1
    found = json.loads(run("compare ported.safetensors original.pt --rtol 1e-3 --json").stdout)
    assert {name: part["ok"] for name, part in found["outputs"].items()} == dict(
        broken=False, far=False, near=True, same=True
    )
    assert list(found["outputs"]) == re.findall(r"^  (\w+) +\d of 4", result.stdout, re.M)[-4:]
    assert list(found["outputs"]) == ["broken", "far", "near", "same"]


def test_a_port_gets_hints(run):
    np.savez("p.npz", **{"w": np.ones((2, 3)), "model.b": np.ones(1)})
    np.savez("q.npz", w=np.ones((3, 2)), b=np.ones(1))
    text = run("compare p.npz q.npz").stdout
    assert "transpose" in text and "without the prefix 'model.'" in text


def test_printed_digits_and_standard_input(run):
    text = repr(torch.tensor(np.load("a.npy")))
    result = run("compare - a.npy --rtol 1e-6", input=text)
    assert result.exit_code == 0 and result.stdout.startswith("undecided")
    assert run("compare - a.npy --rtol 1e-6 --as-written", input=text).exit_code == 1


def test_uint16_is_compared_only_if_no_guess_is_needed(run):
    for name, values in (("u", [-1, 2]), ("v", [-12, 2])):
        np.save(name, np.array(values, ml_dtypes.bfloat16).view("u2"))
    result = run("compare u.npy v.npy --rtol 1e-2")
    assert result.exit_code == 2 and "--dtype bfloat16" in result.stderr and "dtype=" not in result.stderr
    assert "11 absolute" in run("compare u.npy v.npy --dtype bfloat16").stdout
    assert "448 absolute" in run("compare u.npy v.npy --dtype uint16").stdout
    assert "may be bfloat16" in run("compare u.npy u.npy").stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("compare a.npy missing.npy", "missing.npy: No such file"),
        ("compare a.npy original.pt", "5 named arrays"),
        ("compare a.npy a.npy --rtol -1", "rtol"),
        ("compare a.npy a.npy --dtype float16", "never casts"),
        ("compare a.npy a.npy --html ci.log", "left alone. Choose another name, or give --overwrite."),
        ("compare a.npy out.bin", "give --dtype and --shape."),
        ("diagnose torch --op exp --grad all --export numpy", "one gradient"),
        ("compare a.npy b.npy --markdown ./b.npy --overwrite", "is an input"),
        ("compare a.npy b.npy --html x --markdown x", "same file name"),
        ("compare a.npy b.npy --json --markdown -", "Only one"),
        ("triage a.npy --json", "a.npy: it is a .npy file"),
        ("triage ci.log --html ci.log --overwrite", "is an input"),
        ("diagnose --cases ci.log", "none of its failures names"),
        ("diagnose --cases configs.txt --dtype float16", "dtype cannot be given"),
        ("diagnose", "Name a side"),
        ("diagnose gpu.npy cpu.npy --op matmul", "Give --inputs"),
        ("diagnose kernels.py:absent --op exp", "defines no absent"),
        ("diagnose torch --op exp --param draws=3", "draws"),
        ("sweep exp --sides numpy --out ci.log", "exists already"),
        ("sweep exp --sides numpy --shapes 5y5", "as a shape"),
    ],
)
def test_bad_input_is_one_line_and_changes_no_file(run, tmp_path, line, cause):
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    result = run(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in (lines := result.stderr.replace("importing\n", "").splitlines())[0] and len(lines) == 1
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


def test_diagnose_judges_files_and_functions(run):
    result = run("diagnose gpu.npy cpu.npy --op matmul --inputs a.npy --inputs b.npy --json")
    assert (json.loads(result.stdout)["culprit"], result.exit_code) == ("actual", 1)
    np.savez("both.npz", y=np.load("b.npy"), x=np.load("a.npy"))
    result = run("diagnose cpu.npy --op matmul --inputs both.npz")
    assert result.exit_code == 0 and "x = both.npz[x], y = both.npz[y]" in result.stdout
    result = run("diagnose numpy:exp kernels.py:crude_exp --inputs a.npy --json")
    assert json.loads(result.stdout)["culprit"] == "expected" and "importing" in result.stderr


def test_diagnose_calls_stored_results_by_their_files(run, tmp_path):
    def labels(sides):
        found = json.loads(run(f"diagnose {sides} --op matmul --inputs a.npy --inputs b.npy --json").stdout)
        return found["actual"]["side"], found["expected"]["side"]

    (tmp_path / "old").mkdir()
    np.save("old/gpu.npy", np.load("cpu.npy"))
    assert labels("old/gpu.npy cpu.npy") == ("gpu.npy", "cpu.npy")
    assert labels("gpu.npy old/gpu.npy") == ("gpu.npy", "old/gpu.npy")
    assert labels("exact cpu.npy") == ("exact", "cpu.npy")
    (tmp_path / "two.py").write_text("def both(x):\n    return {'p': x + x, 'q': x * x}\n")
    a = np.load("a.npy")
    np.savez("bad.npz", p=3 * a, q=a)
    text = run("diagnose bad.npz --op two.py:both --inputs a.npy").stdout
    assert text.count("actual (bad.npz) is at fault") == 2 and "given result" not in text


def test_diagnose_judges_all_gradients(run):
    assert run("diagnose torch --op matmul --shape 3x4 --grad all").exit_code == 0
    line = "diagnose kernels.py:half_detached --op kernels.py:product --inputs a.npy --inputs a.npy --json"
    culprits = [json.loads(run(line + grad).stdout)["culprit"] for grad in ("", " --grad all")]
    assert culprits == ["neither", "actual"]
    alone = run("diagnose kernels.py:product --inputs a.npy --inputs a.npy --grad y")
    assert alone.exit_code == 0 and "gradient: y" in alone.stdout


def test_a_saved_pair_stands_for_both_sides(run, tmp_path):
    write_pair(tmp_path / "t.pair", us.Pair(np.load("gpu.npy"), np.load("cpu.npy"), 1e-6, 0.0, "test_a"))
    assert "outside rtol=1e-06" in run("compare t.pair").stdout
    assert run("compare t.pair --rtol 0.01").exit_code == 0
    assert run("diagnose t.pair --op matmul --inputs a.npy --inputs b.npy").stdout.startswith("actual")


def test_sweep_gives_the_rows_of_the_function(run, tmp_path):
    result = run("sweep matmul --sides torch --shapes 3x4 --draws 2 --seed 5 --grad y --out rows --json")
    frame = us.sweep("matmul", ["torch"], [(3, 4)], draws=2, seed=5, grad="y").frame
    assert us.load("rows").frame.equals(frame) and len(json.loads(result.stdout)["frame"]) == 2
    assert (result.exit_code, run("sweep exp --sides kernels.py:crude_exp --draws 2").exit_code) == (0, 1)


def test_sweep_takes_a_precision(run):
    assert "sum (precision=tf32)" in run("sweep sum --sides numpy --draws 1 --precision tf32").stdout


def test_triage_prints_a_list(run, tmp_path):
    found = json.loads(run("triage - --json", input=(tmp_path / "ci.log").read_bytes()).stdout)
    assert [(each["mismatched"], each["total"], each["dtype"]) for each in found] == [
        (1, 2, "float32"),
        (1, 1, "float32"),
    ]
    assert found[1]["max_rel"] == "inf"
    assert run("triage - --json", input="all passed\n").stdout == "[]\n"
    many = run("triage - --markdown -", input=failure([1], [2]) * 25).stdout
    assert "25 numerical failures" in many and "5 more" in many


def test_cases_run_from_a_list_and_from_a_log(run, tmp_path, paddle):
    case = 'paddle.sum(Tensor([2, 3],"float32"), axis=1, )'
    lines = f"{case}\n\npaddle.ones(list[2], )\npaddle.abs(\n"
    result = run("diagnose --cases - --json --draws 10", input=lines)
    found = json.loads(result.stdout)
    assert [(each["line"], each["status"]) for each in found] == [(1, "ran"), (3, "skipped"), (4, "unparsed")]
    assert (found[0]["verdict"]["culprit"], result.exit_code) == ("neither", 0)

    (tmp_path / "api.log").write_text(f"[accuracy error] backward {case}\n{failure([1], [2])}" * 2)
    (row,) = json.loads(run("diagnose --cases api.log --json --draws 10").stdout)
    assert (row["status"], row["backward"]) == ("ran", True)
    assert [each["rerun"]["status"] for each in json.loads(run("triage api.log --rerun --json").stdout)] == [
        "ran"
    ] * 2
    panel = us.investigate("api.log")
    panel._rerun.click()
    assert panel.results[1].verdict.op.startswith("sum_grad") and "<img" in panel._view.value
