import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers.shell import cli

import ulpscope as us
from ulpscope._sides import environments


def test_adopt_list_and_remove(home, bare_python):
    assert cli("env", "add", "mine", "--python", bare_python).exit_code == 0
    (listed,) = json.loads(cli("env", "list", "--json").stdout)
    assert (listed["name"], listed["adopted"], list(listed["backends"])) == ("mine", True, ["numpy"])
    assert "adopted from" in cli("env", "list").stdout
    assert us.diagnose("mine", "exact", np.ones(3), "sum").actual.side.startswith(
        f"numpy {np.__version__} (mine"
    )
    assert cli("env", "remove", "mine").exit_code == 0
    assert Path(bare_python).exists()
    assert environments.names() == []


def test_build_use_and_delete(home, tmp_path, only_numpy, monkeypatch):
    wheel = tmp_path / "answer-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("answer.py", "def twice(x):\n    return 2 * x\n")
        archive.writestr(
            "answer-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: answer\nVersion: 1.0\n"
        )
        archive.writestr("answer-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("answer-1.0.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert cli("env", "add", "built", wheel, "--set", f"PYTHONPATH={only_numpy}").exit_code == 0
    assert us.on("built", "answer:twice")(np.arange(3)).tolist() == [0, 2, 4]

    python = environments.get("built").python
    assert cli("env", "add", "again", "--python", python, "--set", f"PYTHONPATH={only_numpy}").exit_code == 0
    assert "again has adopted" in cli("env", "remove", "built").stderr
    assert [cli("env", "remove", name).exit_code for name in ("again", "built")] == [0, 0]
    assert list((home / "envs").iterdir()) == []


def test_a_failed_build_leaves_nothing(home, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    result = cli("env", "add", "broken", "no-such-package==1")
    assert (result.exit_code, "no-such-package" in result.stderr) == (2, True)
    assert list((home / "envs").iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["add", "../up", "--python", sys.executable], "cannot name"),
        (["add", "torch", "--python", sys.executable], "cannot name"),
        (["add", "new"], "Give requirements"),
        (["add", "new", "--python", "no/such/python"], "not a program"),
        (["add", "new", "--python", "true"], "not a Python"),
        (["add", "new", "--python", sys.executable, "--set", "oops"], "NAME=VALUE"),
        (["add", "new", "--python", sys.executable, "--timeout", "0"], "timeout"),
        (["add", "new", "--python", sys.executable, "--backend", "jaxx"], "Unknown backend"),
        (["add", "bare", "--python", sys.executable], "exists already"),
        (["remove", ".."], "Unknown environment"),
        (["remove", "baer"], "Did you mean 'bare'"),
    ],
)
def test_bad_input_exits_2_and_changes_nothing(bare, home, arguments, cause):
    result = cli("env", *arguments)
    assert (result.exit_code, cause in result.stderr) == (2, True)
    assert [path.name for path in (home / "envs").iterdir()] == ["bare"]


def test_a_damaged_entry_spares_the_others_and_can_be_removed(bare, home):
    (home / "envs/bad").mkdir()
    (home / "envs/bad/env.json").write_text("{")
    result = cli("env", "list")
    assert "bare" in result.stdout
    assert "env remove bad" in result.stderr
    assert cli("env", "remove", "bad").exit_code == 0


def test_format_version_1_opens(home):
    (home / "envs/old").mkdir(parents=True)
    (home / "envs/old/env.json").write_bytes((Path(__file__).parents[1] / "stored/env_v1.json").read_bytes())
    found = environments.get("old")
    assert (found.backends["scipy"], found.variables, found.timeout) == ("1.14.1", {"MKL_CBWR": "AVX2"}, 60)
    assert "its Python is missing" in repr(found)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("torch:gpu", "Unknown device"),
        ("numpy:cuda", "only on the CPU"),
        ("bare:torch", "backend of bare"),
        ("nowhere", "env add"),
    ],
)
def test_bad_side_names(bare, name, cause):
    with pytest.raises(us.UlpscopeError, match=cause):
        us.diagnose(name, "exact", np.ones(3), "sum")
