"""The wheel, the source archive and a git URL, each installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile

import pytest
from helpers.execution import ROOT
from packaging.requirements import Requirement

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SHIPPED = sorted(
    path.relative_to(ROOT).as_posix()
    for pattern in ("notebooks/0*.ipynb", "data/*.*", "docs/**/*.*")
    for path in ROOT.glob(pattern)
    if path.suffix != ".py"
)


def run(*command, cwd):
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHONP", "GIT_"))
    }
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with the working tree's files, and the litter that using the notebooks leaves."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("toolkit", "notebooks", "data", "docs"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in ("tolerance.py", "Untitled.ipynb", ".ipynb_checkpoints/00_start_here-checkpoint.ipynb"):
        (folder / "notebooks" / name).parent.mkdir(exist_ok=True)
        (folder / "notebooks" / name).touch()
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Release"]):
        run(*git, *command, cwd=folder)
    run(sys.executable, "-m", "hatchling", "build", cwd=folder)
    return folder


def test_the_wheel_holds_the_package_and_the_lab_and_nothing_else(source):
    names = zipfile.ZipFile(next(source.glob("dist/*.whl"))).namelist()
    paths = (path for ending in ("py", "html", "js", "css") for path in ROOT.glob(f"toolkit/**/*.{ending}"))
    code = [path.relative_to(ROOT / "toolkit").as_posix() for path in paths]
    others = ["ulpscope/py.typed", "ulpscope/__init__.pyi"]
    wanted = [*code, *others, *(f"ulpscope/_lab/{name}" for name in SHIPPED)]
    assert sorted(name for name in names if ".dist-info/" not in name) == sorted(wanted)
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git", "editable"])
def test_an_install_has_the_command_the_plugin_and_the_lab(source, tmp_path, kind):
    what = {
        "wheel": source.glob("dist/*.whl"),
        "sdist": source.glob("dist/*.tar.gz"),
        "git": [f"git+{source.as_uri()}"],
        "editable": ["-e", source],
    }[kind]
    venv.create(tmp_path / "venv", symlinks=True)
    # The dependencies are borrowed, so nothing is downloaded. They come last, behind what is installed.
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "zz.pth").write_text(sysconfig.get_path("purelib"))
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/ulpscope"
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir")
    run(python, "-m", "pip", "install", "--ignore-installed", *options, *what, cwd=tmp_path)

    probe = """from importlib import metadata, util
print(util.find_spec("ulpscope").origin)
print(metadata.distribution("ulpscope").entry_points.select(group="pytest11")["ulpscope"].load().__file__)"""
    home = str(source if kind == "editable" else tmp_path / "venv")
    assert [line.startswith(home) for line in run(python, "-c", probe, cwd=tmp_path).splitlines()] == [
        True
    ] * 2
    run(command, "lab", "lab", "--no-open", cwd=tmp_path)
    copied = {path.relative_to(tmp_path / "lab").as_posix(): path for path in tmp_path.glob("lab/*/**/*.*")}
    assert sorted(copied) == SHIPPED
    assert [name for name in SHIPPED if copied[name].read_bytes() != (ROOT / name).read_bytes()] == []


def test_the_conda_environment_asks_for_what_the_project_does():
    listed = {line.strip("- ") for line in (ROOT / "environment.yml").read_text().splitlines()}
    extras = [
        lines for name, lines in PROJECT["optional-dependencies"].items() if name not in ("dev", "paddle")
    ]
    needed = {each.name: each.specifier for each in map(Requirement, sum(extras, PROJECT["dependencies"]))}
    renamed = {"matplotlib": "matplotlib-base", "torch": "pytorch-cpu"}
    assert {f"{renamed.get(name, name)}{bound}" for name, bound in needed.items()} - listed == set()
