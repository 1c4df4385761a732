"""A named build: live where it is present, and otherwise its recording."""

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ulpscope._arrays.formats import Array
from ulpscope._arrays.frameworks.host import machine
from ulpscope._arrays.frameworks.recorder import packed
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.files import as_path
from ulpscope._sides.recording import case_entry

from . import environments
from .machine import tags
from .recording import read_recording
from .resolve import place
from .side import Outcome, Side
from .workers import Live

# Names a folder. While it is set, builds must be live, and all that they answer is noted there.
JOURNAL = "ULPSCOPE_JOURNAL"


@dataclass(frozen=True)
class _Journalled(Live):
    def run(self, side: Side, arrays: Sequence[Array]) -> Outcome:
        assert side.op
        reply, about = self.reply(side, arrays), self.about(side)
        build = {"backend": side.backend, "device": side.device, "function": ""}
        build |= {key: about[key] for key in ("version", "numpy", "device_name")}
        line = {
            "machine": about["machine"],
            "side": build,
            "case": case_entry(side.op, arrays),
            "reply": reply,
        }
        with (Path(os.environ[JOURNAL]) / f"{self.environment.name}.jsonl").open("a") as journal:
            journal.write(json.dumps(line) + "\n")
        return Outcome.read(reply)


def from_journal(path: Path) -> bytes:
    """The recording of one environment's journal."""
    sides, cases = {}, dict[str, Any]()
    for line in map(json.loads, path.read_text().splitlines()):
        name, host = line["side"]["backend"], line["machine"]
        sides[name] = line["side"]
        cases.setdefault(json.dumps(line["case"]), line["case"] | {"results": {}})["results"][name] = line[
            "reply"
        ]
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
        build = (_Journalled if os.environ.get(JOURNAL) else Live)(environments.get(environment))
        return dataclasses.replace(place(name, None), build=build)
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
        return dataclasses.replace(side, build=Live(environments.get(environments.LOCAL)))
    return side
