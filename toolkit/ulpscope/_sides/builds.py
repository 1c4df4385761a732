"""A named build: live where it is present, and otherwise its recording."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.files import as_path

from . import environments
from .machine import tags
from .recording import case_entry, read_recording
from .remote import Remote
from .resolve import place
from .side import Inputs, Side
from .worker.host import machine
from .worker.recorder import packed

# Names a folder. While it is set, builds must be live, and every reply is logged there.
JOURNAL = "ULPSCOPE_JOURNAL"


class _Journalled(Remote):
    def reply(self, inputs: Inputs) -> dict[str, Any]:
        assert self.op
        reply, about = super().reply(inputs), self.about()
        side = {"backend": self.backend, "device": self.device, "function": ""}
        side |= {key: about[key] for key in ("version", "numpy", "device_name", "blas")}
        case = case_entry(self.op, inputs.arrays)
        line = {"machine": about["machine"] | about["system"], "side": side, "case": case, "reply": reply}
        with (Path(os.environ[JOURNAL]) / f"{self.build.name}.jsonl").open("a") as journal:
            journal.write(json.dumps(line) + "\n")
        return reply


def from_journal(path: Path) -> bytes:
    """The recording of one environment's journal."""
    sides, cases = {}, dict[str, Any]()
    for line in map(json.loads, path.read_text().splitlines()):
        name, host = line["side"]["backend"], line["machine"]
        sides[name] = line["side"]
        case = cases.setdefault(json.dumps(line["case"]), line["case"] | {"results": {}})
        case["results"][name] = line["reply"]
    return packed(host, sides, list(cases.values()))


def live_or_recorded(name: str, folder: Any) -> Side:
    """The environment `name` as a side if it exists, and otherwise its recording, `folder/name.json.gz`.

    "name:backend" picks among several backends. If this interpreter has the very build that was
    recorded, that runs live. The side's label says "recorded" when it is.
    """
    if not isinstance(name, str):
        raise UlpscopeError("live_or_recorded takes an environment's name first.")
    environment, _, backend = name.partition(":")
    if environment in environments.names() or os.environ.get(JOURNAL):
        kind = _Journalled if os.environ.get(JOURNAL) else Remote
        build, found = environments.get(environment), place(name, None)
        return kind(name, backend=found.backend, device=found.device, build=build)
    if not (path := as_path(folder) / f"{environment}.json.gz").exists():
        raise UlpscopeError(f"There is neither an environment {environment!r} nor a recording {path}.")
    recording = read_recording(path)
    side = dataclasses.replace(recording[backend or next(iter(recording.sides))], name=name)
    same_machine = tags(recording.machine, native=True) == tags(machine(), native=True)
    if (
        same_machine
        and side.device == "cpu"
        and not side.title
        and environments.installed(str(side.backend)) == side.version.partition("+")[0]
    ):
        return Remote(name, backend=side.backend, build=environments.get(environments.LOCAL))
    return side
