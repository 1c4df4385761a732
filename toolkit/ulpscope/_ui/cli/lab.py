"""ulpscope lab."""

import os
import tempfile
from importlib import util
from pathlib import Path

import click

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.files import as_path
from ulpscope._common.result import count, printable

from .lab_files import Copied, copy_to
from .output import echo

FOLDER = "ulpscope-lab"
FIRST = "notebooks/00_start_here.ipynb"


def _summary(done: Copied, folder: Path) -> list[str]:
    lines = [f"Copied {count(len(done.added), 'file')} to {folder}."] if done.added else []
    if done.updated:
        lines.append(f"Updated {count(len(done.updated), 'file')} in {folder} that you had not changed.")
    if done.kept:
        lines.append(f"Kept your version of {count(len(done.kept), 'file')} in {folder}:")
        for name in done.kept:
            lines.append(f"  {name}  (this release has a new one)" if name in done.outdated else f"  {name}")
        lines.append("To get the original of one, rename yours and run this again.")
    return lines or [f"{folder} is up to date."]


def _serve(folder: Path, options: list[str]) -> None:
    from ipykernel.kernelspec import write_kernel_spec
    from jupyterlab.labapp import LabApp

    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in options:
        options = ["--allow-root", *options]
    with tempfile.TemporaryDirectory(prefix="ulpscope-") as own:
        # The notebooks ask for the kernel "python3", which the user may have pointed at another Python.
        write_kernel_spec(Path(own, "kernels", "python3"))
        os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, [own, os.environ.get("JUPYTER_PATH")]))
        LabApp.launch_instance(
            [f"--ServerApp.root_dir={folder}", f"--LabApp.default_url=/lab/tree/{FIRST}", *options]
        )


@click.command(short_help="Copy the notebooks to a folder, and open them in JupyterLab.")
@click.argument("arguments", nargs=-1, metavar="[DIR] [-- JUPYTER_OPTIONS]")
@click.option("--no-open", is_flag=True, help="Only copy.")
def lab(arguments: tuple[str, ...], no_open: bool) -> None:
    """Copy the notebooks, their data and the manual to DIR, and open JupyterLab there.

    DIR is ./ulpscope-lab unless you name another. A file that you changed is kept, a missing one is
    restored, and after an upgrade the others are updated.

    \b
    ulpscope lab
    ulpscope lab ~/numerics --no-open
    ulpscope lab ~/numerics -- --no-browser --port 8890
    """
    options = list(arguments)
    name = options.pop(0) if options and not options[0].startswith("-") else FOLDER
    if options and not options[0].startswith("-"):
        raise UlpscopeError(f"lab takes one folder, and got both {name!r} and {options[0]!r}.")
    if options and no_open:
        raise UlpscopeError(f"{options[0]} would go to JupyterLab, which --no-open does not start.")
    folder = as_path(name).absolute()
    for line in _summary(copy_to(folder), folder):
        echo(printable(line))
    if no_open:
        return
    if not util.find_spec("jupyterlab"):
        raise UlpscopeError(
            "The notebooks are copied, but opening them needs the lab extra. Run: pip install jupyterlab"
        )
    _serve(folder, options)
