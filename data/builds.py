"""Adds the builds that the notebooks compare, as ulpscope environments. Those that exist are kept."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import arm

from ulpscope._sides import environments

_ARM_FOLDER = Path(__file__).absolute().parent.parent / ".builds" / "arm"
_NUMPY = "numpy==2.2.6"
# Per name, the Python version and the requirements.
NATIVE = {
    "paddle262": ("3.11", ["paddlepaddle==2.6.2", "numpy<2"]),
    "paddle300": ("3.11", ["paddlepaddle==3.0.0", _NUMPY]),
    "paddle331": ("3.11", ["paddlepaddle==3.3.1", _NUMPY]),
    "lite": ("3.10", ["paddlelite==2.13rc0", "paddlepaddle==2.6.2", "numpy<2"]),
    "scipy114": ("3.11", ["scipy==1.14.1", _NUMPY]),
    "scipy117": ("3.11", ["scipy==1.17.1", _NUMPY]),
}
EMULATED = {
    "arm114": ["paddlepaddle==3.2.2", "setuptools", "scipy==1.14.1", _NUMPY],
    "arm117": ["paddlepaddle==3.2.2", "setuptools", "scipy==1.17.1", _NUMPY],
}


def _python(version: str) -> str:
    """From the PATH or from pyenv, whose shims exist even for versions that are not switched on."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    for found in [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]:
        if found and subprocess.run([found, "-c", ""], capture_output=True).returncode == 0:
            return str(found)
    sys.exit(f"These builds need Python {version}. Put python{version} on the PATH.")


def add_missing() -> None:
    for name in (*NATIVE, *EMULATED, "torch_default"):
        if name in environments.names():
            made = environments.get(name)
        elif name in NATIVE:
            made = environments.add(name, NATIVE[name][1], _python(NATIVE[name][0]))
        elif name in EMULATED:
            made = environments.add(name, python=str(arm.interpreter(_ARM_FOLDER, name, EMULATED[name])))
        else:
            plain = {"ATEN_CPU_CAPABILITY": "default"}
            made = environments.add(name, python=sys.executable, variables=plain, backend="torch")
        print(made, flush=True)


if __name__ == "__main__":
    add_missing()
