"""ulpscope lab, as far as copying goes. test_browser.py opens JupyterLab with it."""

import hashlib
import json
import os
import re

import nbformat
import pytest
from click.testing import CliRunner
from helpers.execution import NOTEBOOKS, ROOT

from ulpscope._ui.cli import main

TOUR, MEAN, MANUAL = "notebooks/00_start_here.ipynb", "notebooks/02_mean_int.ipynb", "docs/trace.md"
MANIFEST = ".ulpscope-lab.json"


def lab(*arguments):
    return CliRunner().invoke(main, ["lab", "--no-open", *map(str, arguments)], catch_exceptions=False)


def is_original(folder, name):
    return (folder / name).read_bytes() == (ROOT / name).read_bytes()


def from_an_older_release(folder, name):
    (folder / name).write_text("old")
    manifest = json.loads((folder / MANIFEST).read_text())
    manifest["files"][name] = hashlib.sha256(b"old").hexdigest()
    (folder / MANIFEST).write_text(json.dumps(manifest))


@pytest.fixture
def folder(tmp_path):
    assert lab(tmp_path / "my lab/é").exit_code == 0
    return tmp_path / "my lab/é"


def test_the_default_folder_is_made_and_then_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert re.fullmatch(r"Copied \d+ files to .*ulpscope-lab\.\n", lab().output)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert lab().output.endswith("ulpscope-lab is up to date.\n")
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_what_the_notebooks_refer_to_is_there(folder):
    cells = [cell for path in NOTEBOOKS for cell in nbformat.read(path, as_version=4).cells]
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    names = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    names += re.findall(r"\.\./data/[\w.]+", "\n".join(cell.source for cell in cells))
    assert len(names) > 10
    assert [name for name in names if not (folder / "notebooks" / name).exists()] == []


def test_edits_are_kept_and_missing_files_restored(folder):
    (folder / TOUR).write_text("mine")
    (folder / "notebooks/own.ipynb").write_text("own")
    (folder / MEAN).unlink()
    for expected in ("Copied 1 file to", "Kept your version of 1 file in"):
        result = lab(folder)
        assert result.exit_code == 0 and result.output.startswith(expected)
        assert f"  {TOUR}\n" in result.output
    assert [(folder / name).read_text() for name in (TOUR, "notebooks/own.ipynb")] == ["mine", "own"]
    assert is_original(folder, MEAN)


def test_an_upgrade_replaces_only_untouched_files(folder):
    for name in (TOUR, MEAN):
        from_an_older_release(folder, name)
    (folder / TOUR).write_text("mine")
    assert lab(folder).output.startswith("Updated 1 file in")
    assert f"{TOUR}  (this release has a new one)" in lab(folder).output
    assert (folder / TOUR).read_text() == "mine" and is_original(folder, MEAN)


def test_files_that_were_there_first_are_kept(tmp_path):
    (tmp_path / MANUAL).parent.mkdir()
    (tmp_path / MANUAL).write_text("mine")
    (tmp_path / TOUR).mkdir(parents=True)
    assert all("Kept your version of 2 files" in lab(tmp_path).output for _ in range(2))
    assert (tmp_path / MANUAL).read_text() == "mine" and (tmp_path / TOUR).is_dir()


def test_a_link_is_neither_replaced_nor_written_through(folder, tmp_path):
    from_an_older_release(folder, TOUR)
    (folder / TOUR).rename(tmp_path / "elsewhere")
    (folder / TOUR).symlink_to(tmp_path / "elsewhere")
    (folder / MEAN).unlink()
    (folder / MEAN).symlink_to(tmp_path / "nowhere")
    (tmp_path / "link").symlink_to(folder)
    assert "Kept your version of 2 files" in lab(tmp_path / "link").output
    assert (folder / TOUR).is_symlink() and (folder / TOUR).read_text() == "old"
    assert (folder / MEAN).is_symlink() and not (tmp_path / "nowhere").exists()


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1, "files": 3}'])
def test_a_damaged_manifest_loses_nothing(folder, text):
    from_an_older_release(folder, TOUR)
    (folder / MANIFEST).write_text(text)
    result = lab(folder)
    assert result.exit_code == 0 and "is damaged" in result.output
    assert (folder / TOUR).read_text() == "old"
    assert "is damaged" not in lab(folder).output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["file"], "file is not a folder"),
        (["file/below"], "Not a directory"),
        (["dangling"], "dangling is not a folder"),
        (["taken"], "data is not a folder"),
        (["newer"], "upgrade ulpscope"),
        ([""], "Expected a file's path"),
        (["one", "two"], "one folder"),
        (["one", "--", "--port=1"], "--no-open does not start"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    for name, text in {"file": "", "taken/data": "", f"newer/{MANIFEST}": '{"format_version": 2}'}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "dangling").symlink_to("nowhere")
    before = sorted(tmp_path.rglob("*"))
    result = lab(*arguments)
    assert result.exit_code == 2 and cause in result.output and result.output.count("\n") == 1
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.skipif(os.name != "posix" or os.geteuid() == 0, reason="root writes anywhere")
def test_a_read_only_folder_serves_only_if_it_is_complete(folder, tmp_path):
    (folder / MANIFEST).unlink()
    (tmp_path / "empty").mkdir(0o555)
    folder.chmod(0o555)
    assert lab(folder).exit_code == 0
    result = lab(tmp_path / "empty")
    assert result.exit_code == 2 and "Permission denied" in result.output


def test_without_jupyterlab_it_copies_and_says_what_to_install(python, core_python, tmp_path):
    done = python("-m", "ulpscope", "lab", "here", interpreter=core_python)
    assert done.returncode == 2 and done.stderr.endswith("Run: pip install jupyterlab\n")
    assert is_original(tmp_path / "here", TOUR)
