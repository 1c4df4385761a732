import gzip
import json
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.execution import ROOT
from helpers.explorer import shown, use
from helpers.moody import moody
from helpers.rms_kernels import Block, small_eps
from helpers.shell import cli

import ulpscope as us
from ulpscope._sides import environments
from ulpscope._sides.builds import JOURNAL, from_journal

DATA, STORED = ROOT / "data", Path(__file__).parents[1] / "stored/recording_v1.json.gz"


def matrices(rng):
    return (rng.random((5, 5)),)


@pytest.fixture(scope="module")
def sums(tmp_path_factory, bare_python):
    """Recorded through the command line, by an interpreter without ulpscope."""
    folder = tmp_path_factory.mktemp("recorded")
    options = ["--sides", "numpy", "--shapes", "4x9", "--dtypes", "float32,float64", "--param", "axis=1"]
    assert cli("record", "sum", *options, "--draws", 30, "-o", folder / "sums.py").exit_code == 0
    subprocess.run([bare_python, "sums.py"], cwd=folder, check=True)
    (path,) = folder.glob("*.json.gz")
    return path


def test_inputs_and_results_are_bit_identical(sums):
    frames = [
        us.sweep("sum", [side], [(4, 9)], ["float32", "float64"], draws=30, axis=1).frame
        for side in (us.load(sums), "numpy")
    ]
    assert set(frames[0]["status"]) == {"ok"}
    assert list(frames[0]["max_ulp"]) == list(frames[1]["max_ulp"])
    assert "recorded on" in frames[0]["build"][0]


def test_the_system_and_the_blas_are_stored(sums):
    recording, blas = us.load(sums), np.show_config(mode="dicts")["Build Dependencies"]["blas"]
    assert recording.machine["system"] == platform.platform()
    assert (
        recording.machine["blas"] == recording.sides["numpy"]["blas"] == f"{blas['name']} {blas['version']}"
    )
    assert "blas" not in us.load(STORED).machine


def test_nothing_is_made_up(sums):
    recording = us.load(sums)
    x = us.sweep("sum", ["numpy"], [(4, 9)], draws=1).inputs(0)[0]
    assert us.diagnose(recording, "exact", x, "sum", axis=1).culprit == "neither"
    others = [(np.nextafter(x, 2), "sum", 1), (x.reshape(9, 4), "sum", 1), (x, "sum", 0), (x, "mean", 1)]
    for inputs, op, axis in others:
        verdict = us.diagnose(recording, "exact", inputs, op, axis=axis)
        assert (verdict.culprit, verdict.actual.status) == ("undecided", "unrecorded")


def test_the_script_survives_crashes_and_overwrites_nothing(tmp_path, python, bare_python):
    script = us.record("sum", [moody], tmp_path / "r.py", [(1,), (3,), (4,), (8,)], draws=1)
    assert python(script, "--timeout", 2, "-o", "out.json.gz", interpreter=bare_python).returncode == 0
    frame = us.sweep("sum", [us.load(tmp_path / "out.json.gz")], [(1,), (3,), (4,), (8,)], draws=1).frame
    assert list(frame["status"]) == ["ok", "crashed", "timed_out", "ok"]
    again = python(script, "-o", "out.json.gz", interpreter=bare_python)
    assert (again.returncode, "exists" in again.stderr) == (2, True)
    with pytest.raises(us.UlpscopeError, match="exists already"):
        us.record("sum", ["numpy"], script)


def test_the_script_names_a_missing_framework(tmp_path, python, bare_python):
    done = python(us.record("sum", ["torch"], tmp_path / "r.py", draws=1), interpreter=bare_python)
    assert (done.returncode, "No module named 'torch'" in done.stderr) == (2, True)
    assert list(tmp_path.glob("*.gz")) == []


def test_half_precision_gradients_under_another_setting(tmp_path, python):
    script = us.record(
        "unfold", ["torch"], tmp_path / "r.py", dtypes="bfloat16", draws=12, grad=True, stride=2
    )
    assert python(script, "-o", "out.gz", ATEN_CPU_CAPABILITY="default").returncode == 0
    t = us.calibrate("torch", "exact", None, "unfold", recordings=tmp_path / "out.gz", grad=True, stride=2)
    assert (t.dtype, t.culprit) == ("bfloat16", "neither")
    assert "ATEN_CPU_CAPABILITY=default" in t.actual


def test_real_differences_show(original):
    old, new, arm = (us.load(DATA / f"{name}.json.gz") for name in ("scipy114", "scipy117", "arm117"))
    assert us.diagnose(old, new, original, "matrix_exp").culprit == "expected"
    verdict = us.diagnose(arm["paddle"], arm["scipy"], original, "matrix_exp")
    assert (verdict.culprit, verdict.cause) == ("expected", "precision_loss")
    assert "recorded on emulated aarch64" in verdict.expected.side


def test_pooling_gives_each_platform_its_own_tolerance(monkeypatch):
    files = [DATA / "scipy117.json.gz", DATA / "arm114.json.gz"]
    t = us.calibrate("scipy", "exact", None, "matrix_exp", recordings=files)
    x86, arm = t.platforms["linux x86_64"], t.platforms["linux aarch64 (emulated)"]
    assert (x86.stopgap, arm.stopgap, t.stopgap) == (True, False, True)
    assert t.rtol >= x86.rtol > 10 * arm.rtol
    assert "1.17.1" in t._blame()
    assert "1.14.1" not in t._blame()
    text = t.export("paddle-dicts")
    assert "emulated" in text
    monkeypatch.setattr(sys, "platform", "linux")
    for processor, own in (("aarch64", arm), ("x86_64", x86), ("riscv64", t)):
        monkeypatch.setattr(platform, "machine", lambda processor=processor: processor)
        exec(text, names := {})
        assert names["RTOL"] == {"float64": own.rtol}
    assert json.loads(t.export("json"))["platforms"]["linux x86_64"]["rtol"] == x86.rtol


def test_a_pooled_tolerance_is_not_called_too_wide():
    files = [DATA / "scipy114.json.gz", DATA / "scipy117.json.gz"]
    assert "tighten" not in repr(us.calibrate("scipy", "exact", None, "matrix_exp", recordings=files))


def test_a_platform_is_not_left_too_tight_for_shapes_it_lacks():
    def draw(rng):
        return rng.standard_normal((8, 8)) if rng.random() < 0.5 else rng.random((5, 5))

    t = us.calibrate(
        "scipy", "exact", draw, "matrix_exp", recordings=DATA / "arm114.json.gz", draws=40, fresh_draws=0
    )
    arm = t.platforms["linux aarch64 (emulated)"]
    assert (arm.rtol, arm.atol) == (t.rtol, t.atol)
    assert "has no float64 8x8" in t.export("paddle-dicts")


def test_pooling_covers_this_machine_and_the_recording():
    arguments = ("torch", "exact", lambda rng: rng.random(64).astype("float32"), "softmax")
    alone = us.calibrate(*arguments, draws=50, fresh_draws=50)
    t = us.calibrate(*arguments, draws=50, fresh_draws=50, recordings=[DATA / "torch_default.json.gz"])
    assert t.rtol >= alone.rtol
    assert t.draws > alone.draws == 50


@pytest.mark.parametrize(
    ("actual", "draw", "op", "cause"),
    [
        ("scipy", lambda rng: rng.random((3, 3)), "matrix_exp", "like the draws"),
        ("scipy", lambda rng: rng.random((5, 5)) / 100, "matrix_exp", "like the draws"),
        ("scipy", matrices, "softmax", "has no softmax"),
        ("torch", matrices, "matrix_exp", "neither side"),
    ],
)
def test_a_recording_of_something_else_is_not_pooled(actual, draw, op, cause):
    with pytest.raises(us.UlpscopeError, match=cause):
        us.calibrate(actual, "exact", draw, op, recordings=DATA / "scipy114.json.gz")


def test_the_explorer_overlays(sums):
    panel = us.explore(us.load(sums), draws=10)
    assert "recorded on" in shown(panel)
    assert len(panel._state.measurement.all_rows()) == 30
    assert "nothing was recorded for these settings" in use(panel, "shapes of x", "2x2")
    assert "Cannot read missing.json.gz" in use(panel, "overlay", "missing.json.gz")


def test_live_where_present_and_otherwise_recorded(bare, tmp_path, monkeypatch):
    x = np.arange(5.0)
    with monkeypatch.context() as patch:
        patch.setenv(JOURNAL, str(tmp_path))
        assert (
            "recorded" not in us.diagnose(us.live_or_recorded(bare, tmp_path), "exact", x, "sum").actual.side
        )
    document = json.loads(gzip.decompress(from_journal(tmp_path / "bare.jsonl")))
    environments.remove(bare)
    with pytest.raises(us.UlpscopeError, match="neither an environment"):
        us.live_or_recorded(bare, tmp_path)
    for version, live in ((np.__version__, True), ("1.0", False)):
        document["sides"]["numpy"]["version"] = version
        (tmp_path / "bare.json.gz").write_text(json.dumps(document))
        side = us.live_or_recorded(bare, tmp_path)
        assert ("recorded" not in side.label) == live
        assert us.diagnose(side, "exact", x, "sum").culprit == "neither"


def test_format_version_1_opens():
    recording = us.load(STORED)
    assert (recording.cases, list(recording.sides)) == (3, ["numpy"])
    assert us.diagnose(recording, "exact", np.array([1, 2, 4], "float32"), "sum", axis=0).actual.max_ulp == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_unpacked_and_resaved_file_reads_alike(tmp_path, encoding):
    text = json.dumps(json.loads(gzip.decompress(STORED.read_bytes())), indent=1)
    (tmp_path / "sent back").write_text(text, encoding, newline="\r\n")
    assert us.load(tmp_path / "sent back")._cases.keys() == us.load(STORED)._cases.keys()


def edited(change):
    document = json.loads(gzip.decompress(STORED.read_bytes()))
    change(document)
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda: b"", "empty"),
        (lambda: STORED.read_bytes()[:-9], "truncated"),
        (lambda: b'{"a": 1}', "not a recording"),
        (lambda: b'{"a":' * 100_000, "damaged"),
        (lambda: edited(lambda d: d.update(format_version=3)), "upgrade"),
        (lambda: edited(lambda d: d.update(format_version=2)), "missing"),
        (lambda: edited(lambda d: d.pop("sides")), "missing"),
        (lambda: edited(lambda d: d["cases"][0]["inputs"][0].update(shape=[10**12])), "damaged"),
        (lambda: edited(lambda d: d["cases"][0]["inputs"][0].update(shape=[-1])), "damaged"),
        (lambda: edited(lambda d: d["cases"][0]["inputs"][0].update(dtype="O")), "Unknown dtype"),
        (lambda: edited(lambda d: d["cases"][0]["results"]["numpy"].update(status="fine")), "damaged"),
        (lambda: edited(lambda d: d["sides"]["numpy"].update(backend="os")), "backend"),
        (lambda: gzip.compress(b" " * 2**21), "unpacks to more"),
    ],
)
def test_bad_files_name_their_cause(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr("ulpscope._sides.recording.MAX_BYTES", 2**20)
    (tmp_path / "bad.json.gz").write_bytes(data())
    with pytest.raises(us.UlpscopeError, match=f"bad.json.gz: .*{cause}"):
        us.load(tmp_path / "bad.json.gz")


def test_text_from_a_recording_stays_text(tmp_path):
    (tmp_path / "r.json").write_bytes(edited(lambda d: d["sides"]["numpy"].update(version="<b>\nimport os")))
    recording = us.load(tmp_path / "r.json")
    assert "&lt;b&gt;" in recording._repr_html_()
    text = us.behaviour("sum", [recording], [np.array([1, 2, 4], "float32")], axis=0).export()
    assert "\nimport os" not in text


@pytest.mark.parametrize(
    "options",
    [
        ["nope"],
        ["sum", "--sides", "exact"],
        ["sum", "--sides", "scipy"],
        ["sum", "--draws", "999999"],
        ["sum", "--param", "out=1"],
        ["matmul", "--grad", "z"],
    ],
)
def test_bad_commands_exit_2(tmp_path, options):
    assert cli("record", *options, "--sides", "torch", "-o", tmp_path / "r.py").exit_code == 2
    assert list(tmp_path.iterdir()) == []


def test_the_data_folder_is_small_and_readable():
    assert sum(path.stat().st_size for path in DATA.glob("*.*")) < 5_000_000
    for path in DATA.glob("*.json.gz"):
        assert ("emulator" in us.load(path).machine) == path.name.startswith("arm")


def test_modules_travel_with_their_weights(tmp_path, python):
    x, kernel = torch.linspace(-1, 2, 12).reshape(3, 4), Block(small_eps)
    options = {"inputs": x, "shapes": [(2, 4)], "dtypes": ["float32", "bfloat16"], "draws": 1}
    script = us.record(Block(), [kernel], tmp_path / "r.py", **options)
    assert "pickle" not in script.read_text()
    assert python(script, "-o", "out.json.gz").returncode == 0
    cases = list(us.load(tmp_path / "out.json.gz")._cases.values())
    assert [case.inputs[0].dtype.name for case in cases] == ["float32", "float32", "bfloat16"]
    for case in cases:
        given = torch.tensor(case.inputs[0].astype("float32")).to(getattr(torch, case.inputs[0].dtype.name))
        live = Block(small_eps).to(given.dtype)(given)
        assert live.tolist() == case.results["Block"].value.tolist()


def scaled_sum(x, scale):
    return x.sum(-1) * scale


def test_format_version_2_opens():
    recording = us.load(STORED.with_name("recording_v2.json.gz"))
    assert (recording.cases, list(recording.sides)) == (3, ["drops_last"])
    recording["drops_last"].check_definition(us.on("numpy", scaled_sum))
    with pytest.raises(us.UlpscopeError, match="recorded for scaled_sum"):
        recording["drops_last"].check_definition(us.on("numpy", matrices))


def test_a_recorded_function_is_a_side_only_for_its_own_definition():
    recording = us.load(STORED.with_name("recording_v2.json.gz"))
    inputs = {"x": np.array([1, 2, 4], "float32"), "scale": 0.5}
    assert us.diagnose(recording, scaled_sum, inputs, op=scaled_sum).culprit == "actual"
    assert us.diagnose(recording, "exact", inputs | {"scale": 2}, op=scaled_sum).actual.status == "unrecorded"
    found = us.search(scaled_sum, recording, inputs=inputs)
    assert (found.replayed, found.outcomes) == (True, {"fault": 3})
    with pytest.raises(us.UlpscopeError, match="recorded for scaled_sum"):
        us.diagnose(recording, "exact", inputs, op=lambda x, scale: x[:-1].sum() * scale)


def test_a_recording_of_an_operator_stays_version_1(sums):
    assert json.loads(gzip.decompress(sums.read_bytes()))["format_version"] == 1


def with_attribute(value):
    block = Block()
    block.extra = value
    return block


@pytest.mark.parametrize(
    ("op", "side", "options", "cause"),
    [
        (Block, lambda: with_attribute(object()), {}, "depends on extra"),
        (Block, lambda: with_attribute(torch.eye(2).to_sparse()), {}, "sparse"),
        (Block, Block, {"grad": True}, "gradients are not recorded"),
        (lambda: torch.frexp, lambda: torch.frexp, {}, "one array per case"),
        (lambda: "matmul", lambda: "torch", {"grad": "all"}, "one at a time"),
    ],
)
def test_what_cannot_travel_is_refused(tmp_path, op, side, options, cause):
    with pytest.raises(us.UlpscopeError, match=cause):
        us.record(op(), [side()], tmp_path / "r.py", inputs=torch.ones(3, 4), **options)
    assert list(tmp_path.iterdir()) == []
