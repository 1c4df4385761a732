"""Describes the machine and the library versions behind a measurement."""

import functools
import importlib.metadata
from collections.abc import Iterable, Mapping

from .side import Computed, Side
from .worker.host import SETTINGS, machine

_installed = functools.cache(importlib.metadata.version)


def platform_name(host: Mapping[str, str]) -> str:
    name = f"{host.get('platform')} {host.get('architecture')}"
    return f"{name} (emulated)" if "emulator" in host else name


def tags(host: Mapping[str, str], native: bool) -> list[str]:
    """What sets a machine apart, for a side's label. `native` names even an ordinary processor."""
    settings = [f"{name}={host[name]}" for name in SETTINGS if name in host]
    if not native and platform_name(host) == platform_name(machine()):
        return settings
    where = (
        host["architecture"] if host["platform"] == "linux" else f"{host['platform']} {host['architecture']}"
    )
    return [f"emulated {where}" if "emulator" in host else where, *settings]


def machine_of(sides: Iterable[Side]) -> dict[str, str]:
    """The machine of the first side that runs."""
    side = next((side for side in sides if not side.is_exact), None)
    return dict(side.about()["machine"]) if isinstance(side, Computed) else machine()


def versions(sides: Iterable[Side]) -> dict[str, str]:
    own = {name: _installed(name) for name in ("ulpscope", "numpy", "python-flint")}
    return own | {side.name if side.build else side.backend: side.version for side in sides if side.backend}
