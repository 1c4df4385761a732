"""An AArch64 Python that runs under qemu-user. It needs Debian 12's apt, and writes only to its folder."""

import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_PLATFORMS = ("manylinux2014_aarch64", "manylinux_2_27_aarch64", "manylinux_2_28_aarch64")


def _unpack_debian(root: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        state = Path(name)
        for folder in ("lists/partial", "archives/partial"):
            (state / folder).mkdir(parents=True)
        (state / "status").touch()
        options = {
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "APT::Sandbox::User": "root",
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
            "Debug::NoLocking": "true",
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in options.items())]
        subprocess.run([*apt, "update"], check=True)
        packages = ["python3.11", "libstdc++6", "libgomp1", "libgfortran5"]
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *packages], check=True)
        for package in (state / "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, root], check=True)


def interpreter(folder: Path, name: str, requirements: list[str]) -> Path:
    """A script that starts the emulated Python with `requirements` installed."""
    if not (qemu := shutil.which("qemu-aarch64")) or not shutil.which("apt-get"):
        sys.exit("The Arm builds need Debian 12 with qemu-user installed.")
    root, packages, script = folder / "root", folder / name, folder / f"python-{name}"
    if not (root / "usr/bin/python3.11").exists():
        root.mkdir(parents=True, exist_ok=True)
        _unpack_debian(root)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--only-binary=:all:"]
    pip += ["--python-version=3.11", *(f"--platform={tag}" for tag in _PLATFORMS), f"--target={packages}"]
    subprocess.run([*pip, "--no-warn-conflicts", *requirements], check=True)
    settings = [f"PYTHONHOME={root}/usr", f"PYTHONPATH={packages}", "ULPSCOPE_EMULATOR=qemu-user"]
    # With -0, sys.executable is this script, so that the emulated Python can start another.
    command = ["env", *settings, qemu, "-L", str(root), "-0", str(script), f"{root}/usr/bin/python3.11"]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    script.chmod(0o755)
    return script
