"""Where a measurement was made, in words."""

import functools
import importlib.metadata
from collections.abc import Iterable, Mapping

from ulpscope._arrays.frameworks.host import SETTINGS, machine

from .side import Side

_installed = functools.cache(importlib.metadata.version)


def platform_name(host: Mapping[str, str]) -> str:
    return f"{host.get('platform')} {host.get('architecture')}" + " (emulated)" * ("emulator" in host)


def tags(host: Mapping[str, str], native: bool) -> list[str]:
    """What sets a machine apart, for a side's label. `native` names even an ordinary processor."""
    system = "" if host["platform"] == "linux" else f"{host['platform']} "
    where = f"{'emulated ' * ('emulator' in host)}{system}{host['architecture']}"
    apart = native or platform_name(host) != platform_name(machine())
    return [where] * apart + [f"{name}={host[name]}" for name in SETTINGS if name in host]


def machine_of(sides: Iterable[Side]) -> dict[str, str]:
    """The machine of the first side that runs."""
    side = next((side for side in sides if not side.is_exact), None)
    return dict(side.build.about(side)["machine"]) if side and side.build else machine()


def versions(sides: Iterable[Side]) -> dict[str, str]:
    own = {name: _installed(name) for name in ("ulpscope", "numpy", "python-flint")}
    return own | {side.name if side.build else side.backend: side.version for side in sides if side.backend}
