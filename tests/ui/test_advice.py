"""Next steps, taken out of the printed text and run as printed. The reader fills in only the capitals."""

import ast
import html
import inspect
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers.shell import cli, failure

import ulpscope as us
from ulpscope._compare.pair import write_pair
from ulpscope._ui.cli import main

X = np.float32([0.1, 0.7, 1.3])
GOOD, BAD = np.exp(X), np.exp(X) * np.float32(1.01)
IN_PYTHON = {"ACTUAL": BAD, "EXPECTED": GOOD, "INPUTS": (X,), "OP": "exp", "KERNEL": "torch", "LOG": "ci.log"}
IN_THE_SHELL = IN_PYTHON | {"ACTUAL": "bad.npy", "EXPECTED": "good.npy", "INPUTS": "x.npy"}
CASE = 'paddle.exp(Tensor([3],"float32"), )'
GRADIENT = "AssertionError: 0.5 not less than or equal to 0.005 : Operator exp error, Gradient Check On "
GRADIENT += "Place(cpu) variable X (shape: (3,), dtype: float32) max gradient diff 5e-01 over limit 5e-03\n"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, values in {"x": X, "good": GOOD, "bad": BAD}.items():
        np.save(name, values)
    write_pair(Path("it's.pair"), us.Pair(BAD, GOOD, 1e-6, 0.0, "test_exp"))


def followed(text):
    """What each call or command between backticks gives, as text."""
    results = []
    for code in re.findall(r"`([^`]+)`", str(text)):
        if code.startswith("ulpscope "):
            done = cli(*(IN_THE_SHELL.get(word, word) for word in shlex.split(code)[1:]))
            results.append(done.output)
        else:
            found = eval(code, {"us": us, **IN_PYTHON})
            results.append(str(getattr(found, "_static_text", found)))
    assert results, text
    return results


def test_after_a_comparison_a_pair_or_a_log():
    Path("ci.log").write_text(failure(BAD, GOOD))
    for text in (
        us.compare(BAD, GOOD),
        us.compare(us.load("tensor([1.1162, 2.0339, 3.7060])"), GOOD),
        cli("compare", "bad.npy", "good.npy").output,
        us.load("it's.pair"),
        us.Pair(BAD, GOOD, 0.0, 0.0, "test_exp"),
        us.triage("ci.log"),
        cli("triage", "ci.log").output,
    ):
        assert all(re.match(r"actual \(.*\) is at fault", each) for each in followed(text)), text


def test_after_a_pair_given_as_an_array_and_after_many_failures():
    refusal = html.unescape(us.investigate("it's.pair", "good.npy")._view.value)
    assert followed(refusal)[0].startswith("not close: 3 of 3")
    Path("ci.log").write_text(failure(BAD, GOOD) * 21)
    assert followed(str(us.triage("ci.log")).splitlines()[-1])[0].count("values differ") == 21


def test_after_a_failed_gradient():
    pytest.importorskip("torch")
    Path("ci.log").write_text(GRADIENT)
    assert us.triage("ci.log")[0].backward
    for text in (us.triage("ci.log"), cli("triage", "ci.log").output):
        assert followed(text)[0].startswith("neither side is at fault")


@pytest.mark.parametrize(("slope", "answer"), [(2, "neither side"), (3, "actual")])
def test_after_gradcheck(slope, answer, monkeypatch):
    torch = pytest.importorskip("torch")

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, dy):
            return slope * ctx.saved_tensors[0] * dy

    monkeypatch.setitem(IN_PYTHON, "FUNCTION", Square.apply)
    monkeypatch.setitem(IN_PYTHON, "INPUTS", (torch.from_numpy(X),))
    Path("ci.log").write_text("GradcheckError: Jacobian mismatch for output 0 with respect to input 0,\n")
    for text in (us.triage("ci.log"), cli("triage", "ci.log").output):
        assert followed(text)[0].startswith(answer)


def test_after_dynamo():
    torch = pytest.importorskip("torch")
    rmse = "RMSE (res-fp64): 0.25000, (ref-fp64): 0.00100 and shape=torch.Size([3]).\n"
    names = {"us": us, "torch": torch, "FUNCTION": lambda x: x.exp(), "INPUTS": (torch.from_numpy(X),)}
    for log in (rmse, f"{rmse}Accuracy failed for key name x.grad\n"):
        Path("ci.log").write_text(log)
        (code,) = re.findall(r"`([^`]+)`", cli("triage", "ci.log").output)
        assert code in str(us.triage("ci.log")) and ("grad=True" in code) == ("x.grad" in log)
        # Without code generation, which takes half a minute.
        with torch.compiler.set_stance(force_backend="eager"):
            assert eval(code, names).culprit == "neither"


def test_after_a_log_that_names_its_case(paddle):
    Path("ci.log").write_text(f"[accuracy error] {CASE}\n{failure(BAD, GOOD)}")
    for text in (us.triage("ci.log"), cli("triage", "ci.log").output):
        assert "neither" in followed(text)[0]


def test_after_a_file_that_exists_or_holds_bits():
    np.save("bits.npy", np.uint16([16256]))
    Path("r.md").write_text("")
    with pytest.raises(us.UlpscopeError) as exists:
        us.report(us.compare(1, 2), "r.md")
    with pytest.warns(us.UlpscopeWarning) as doubt:
        us.load("bits.npy")
    (keyword,) = re.findall(r"\w+=\w+", str(exists.value))
    assert eval(f"us.report(us.compare(1, 2), 'r.md', {keyword})") == Path("r.md").read_text()
    keywords = re.findall(r"\w+='\w+'", str(doubt[0].message))
    assert [eval(f"us.load('bits.npy', {keyword})")[0] for keyword in keywords] == [1, 16256]


def shifted_exp(x):
    return np.exp(x) + 1


def test_after_a_verdict():
    """A verdict names a call or a keyword, for the arguments that the reader has just given."""

    def draw(rng):
        return rng.random(3, np.float32)

    (name,) = re.findall(r"(\w+)\(\)", us.diagnose(np.exp, "exact", X).advice)
    assert getattr(us, name)(np.exp, "exact", draw, draws=20, fresh_draws=0).rtol < 1e-5
    name, keyword = re.search(r"(\w+)\(\) as (\w+)=", us.diagnose(shifted_exp, np.exp, X).advice).groups()
    assert getattr(us, name)(shifted_exp, np.exp, X, **{keyword: np.exp}).culprit == "actual"
    call = re.search(r"us\.on\(.*?\)", us.diagnose(lambda x: x.absent(), np.exp, X).advice)[0]
    torch = pytest.importorskip("torch")
    assert us.diagnose(eval(call, {"us": us, "fn": torch.exp}), np.exp, X).culprit == "neither"


def advice_in_the_source():
    for path in Path(us.__file__).parent.glob("_verdict/*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Advice":
                yield from (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))


def flags_of(command):
    yield from (name for each in command.params for name in each.opts)
    for inner in getattr(command, "commands", {}).values():
        yield from flags_of(inner)


def test_whatever_any_verdict_names_exists():
    text = " ".join(map(str, advice_in_the_source()))
    calls, keywords = set(re.findall(r"(\w+)\(", text)), set(re.findall(r"(\w+)=", text))
    # eval() is a module's method.
    assert len(calls) > 5 and calls - set(us.__all__) == {"eval"}
    accepted = {name for call in (us.diagnose, us.record) for name in inspect.signature(call).parameters}
    assert keywords - accepted == {"grad", "precision"}
    assert set(re.findall(r"--[\w-]+", text)) <= set(flags_of(main))
    assert set(re.findall(r"`ulpscope (\w+)", text)) <= set(main.commands)
