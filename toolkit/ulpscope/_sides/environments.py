"""Named interpreters: built or adopted, listed and removed."""

import contextlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._common.errors import UlpscopeError, non_negative, unknown
from ulpscope._common.files import write_file
from ulpscope._common.result import Message, Result

from .worker.client import CASE_SECONDS, STARTUP_SECONDS

FORMAT_VERSION = 1
LOCAL = "local"
# This never grows: a user may have an environment with a later backend's name, which then hides the backend.
RESERVED = {"numpy", "scipy", "torch", "paddle", "paddlelite", "exact", LOCAL, "cpu", "cuda", "mps"}
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}")
# A name stands for the first of these that was asked for, or else that is installed.
_DISTRIBUTIONS = {name: each.distributions for name, each in reversed(FRAMEWORKS.items())}
_PROBE = """
import json, platform, sys
if sys.version_info < (3, 8):
    sys.exit("it is older than Python 3.8")
import importlib.metadata as metadata, importlib.util as util
sys.path[:] = [path for path in sys.path if path]
def version(names):
    for name in names:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            pass
    return ""
found = {name: version(names) for name, names in json.loads(sys.argv[1]).items() if util.find_spec(name)}
print("\\n" + json.dumps([platform.python_version(), platform.machine(), found]))
"""


@dataclass(frozen=True, repr=False, eq=False)
class Environment(Result):
    name: str
    python: str
    adopted: bool = True
    requirements: Sequence[str] = ()
    # Each backend's version when it was added. The name alone runs the first that has the operator.
    backends: Mapping[str, str] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    timeout: float = CASE_SECONDS
    description: str = ""

    def row(self) -> tuple[str, ...]:
        builds = ", ".join(f"{name} {version}".strip() for name, version in self.backends.items())
        settings = "".join(f", {name}={value}" for name, value in self.variables.items())
        origin = f"adopted from {self.python}" if self.adopted else "built"
        gone = "" if os.path.exists(self.python) else "; its Python is missing"
        return self.name, builds, f"{self.description}{settings}", origin + gone

    def _message(self) -> Message:
        return Message("{}: {} ({}; {})".format(*self.row()))

    def process_variables(self) -> dict[str, str]:
        """The caller's module paths would leak its packages into another interpreter."""
        hidden = () if self.name == LOCAL else ("PYTHONPATH", "PYTHONHOME", "__PYVENV_LAUNCHER__")
        return {**{name: value for name, value in os.environ.items() if name not in hidden}, **self.variables}


def installed(backend: str) -> str:
    """The version of a backend in this interpreter, found without importing it; "" if it is absent."""
    for name in _DISTRIBUTIONS[backend]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name).partition("+")[0]
    return ""


def home() -> Path:
    import platformdirs

    return Path(os.environ.get("ULPSCOPE_HOME") or platformdirs.user_data_dir("ulpscope")).absolute() / "envs"


def names() -> list[str]:
    return sorted(path.parent.name for path in home().glob("*/env.json"))


def get(name: str) -> Environment:
    if name == LOCAL:
        return Environment(LOCAL, sys.executable, backends=dict.fromkeys(FRAMEWORKS, ""))
    if name not in names():
        raise unknown("environment", name, names())
    path = home() / name / "env.json"
    try:
        with path.open("rb") as stream:
            stored = json.loads(stream.read(2**20))
        if stored.pop("format_version") != FORMAT_VERSION:
            raise ValueError("another release of ulpscope wrote it")
        found = Environment(**stored | {"name": name})
        texts = [found.python, *found.variables.values(), *found.backends.values()]
        if not (all(isinstance(text, str) for text in texts) and {*found.backends} <= {*FRAMEWORKS}):
            raise ValueError("a field has the wrong type")
        non_negative("timeout", found.timeout)
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UlpscopeError(
            f"Cannot read {path} ({error}). Run `ulpscope env remove {name}` and add it again."
        ) from error
    return found


def _run(
    command: Sequence[str], variables: Mapping[str, str], doing: str, seconds: float | None = None
) -> str:
    try:
        done = subprocess.run(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UlpscopeError(f"Cannot {doing}: {getattr(error, 'strerror', 'it gave no answer')}.") from error
    if done.returncode:
        lines = (done.stderr.strip() or done.stdout.strip() or f"exit status {done.returncode}").splitlines()
        errors = [line for line in lines if line.startswith("ERROR") and "ResolutionImpossible" not in line]
        raise UlpscopeError(f"Cannot {doing}: {(errors or lines)[-1]:.400}")
    return done.stdout


def _probe(python: str, variables: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    output = _run(
        [python, "-c", _PROBE, json.dumps(_DISTRIBUTIONS)], variables, f"use {python}", STARTUP_SECONDS
    )
    try:
        version, architecture, found = json.loads(output.splitlines()[-1])
    except (ValueError, IndexError, TypeError):
        raise UlpscopeError(f"Cannot use {python}: it is not a Python interpreter.") from None
    return f"Python {version} {architecture}", found


def _asked_for(requirements: Sequence[str]) -> list[str]:
    stems = {
        re.split(r"[^A-Za-z0-9_-]|-(?=\d)", Path(each).name)[0].lower().replace("_", "-")
        for each in requirements
    }
    return [backend for backend, distributions in _DISTRIBUTIONS.items() if stems & {*distributions}]


def _build(folder: Path, base: str, requirements: Sequence[str], variables: Mapping[str, str]) -> str:
    _run([base, "-m", "venv", str(folder / "venv")], variables, f"make an environment with {base}")
    python = str(folder / "venv" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python"))
    extras = ["numpy", *(name for each in _asked_for(requirements) for name in FRAMEWORKS[each].companions)]
    install = [python, "-m", "pip", "install", "--disable-pip-version-check", *requirements, *extras]
    _run(install, variables, f"install {' '.join(requirements)}")
    return python


def add(
    name: str,
    requirements: Sequence[str] = (),
    python: str | None = None,
    variables: Mapping[str, str] | None = None,
    timeout: float = CASE_SECONDS,
    backend: str | None = None,
) -> Environment:
    """Build an environment with `requirements` from `python`, or with none, adopt `python` as it is."""
    if not _NAME.fullmatch(name) or name.lower() in RESERVED:
        raise UlpscopeError(
            f"{name!r:.60} cannot name an environment. Use up to 40 letters, digits, dots, dashes and "
            f"underscores, and none of: {', '.join(sorted(RESERVED))}."
        )
    if not (requirements or python):
        raise UlpscopeError("Give requirements to build an environment, or --python alone to adopt one.")
    if not 0 < non_negative("timeout", timeout) <= 1e6:
        raise UlpscopeError("timeout must be above 0 and at most a million seconds.")
    # Never resolved: a virtual environment's python is a link, and its target lacks the packages.
    if not (base := shutil.which(os.path.expanduser(python or sys.executable))):
        raise UlpscopeError(
            f"{python} is not a program. Give the interpreter itself, such as venv/bin/python."
        )
    base, folder, settings = os.path.abspath(base), home() / name, dict(variables or {})
    process = Environment(name, base, variables=settings).process_variables()
    _probe(base, process)
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        raise UlpscopeError(
            f"{name} exists already. To replace it, run `ulpscope env remove {name}`."
        ) from None
    except OSError as error:
        raise UlpscopeError(f"Cannot write {folder}: {error.strerror}.") from error
    try:
        chosen = _build(folder, base, requirements, process) if requirements else base
        description, found = _probe(chosen, process)
        if "numpy" not in found:
            raise UlpscopeError(f"{chosen} has no NumPy, which the worker needs. Install it there first.")
        if backend and backend not in found:
            raise unknown(f"backend of {name}", backend, found)
        backends = {
            each: found[each] for each in (backend or "", *_asked_for(requirements), *found) if each in found
        }
        made = Environment(
            name, chosen, not requirements, requirements, backends, settings, timeout, description
        )
        text = json.dumps({"format_version": FORMAT_VERSION, **made.to_dict()}, indent=2)
        write_file(folder / "env.json", lambda to: to.write_text(text), overwrite=False)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return made


def remove(name: str) -> None:
    """Delete the environment's own folder. An adopted interpreter lies elsewhere, and is never touched."""
    folder = home() / name
    if not _NAME.fullmatch(name) or not folder.is_dir():
        raise unknown("environment", name, names())
    for other in names():
        try:
            python = Path(get(other).python)
        except UlpscopeError:
            continue
        if other != name and python.parent.resolve().is_relative_to(folder.resolve()):
            raise UlpscopeError(f"{other} has adopted the interpreter of {name}. Remove {other} first.")
    try:
        folder.unlink() if folder.is_symlink() else shutil.rmtree(folder)
    except OSError as error:
        raise UlpscopeError(f"Cannot remove {folder}: {error.strerror}.") from error
