"""The main program of a recording script."""

from __future__ import annotations

import argparse
import base64
import gzip
import itertools
import json
import sys
from pathlib import Path
from typing import Any

from ulpscope._arrays.frameworks.bits import decode, encode

from .client import CASE_SECONDS, Worker
from .host import machine
from .server import serve, system

# Version 2 adds the definition. A recording of an operator has none, and stays readable as version 1.
RECORDING_VERSION = 2


def packed(host: Any, sides: Any, cases: Any, definition: Any = None) -> bytes:
    """A recording's file. The same results give the same bytes."""
    header: dict[str, Any] = {"format": "recording", "format_version": 1}
    if definition:
        header.update(format_version=RECORDING_VERSION, definition=definition)
    text = json.dumps({**header, "machine": host, "sides": sides, "cases": cases}, separators=(",", ":"))
    return gzip.compress(text.encode(), mtime=0)


def _output(parser: Any, given: str | None, script: Path) -> Path:
    host = machine()
    stem = f"{script.stem}-{host['platform']}-{host['architecture']}"
    names = (Path(f"{stem}-{n}.json.gz" if n > 1 else f"{stem}.json.gz") for n in itertools.count(1))
    path = Path(given) if given else next(name for name in names if not name.exists())
    try:
        path.open("xb").close()
        path.unlink()
    except OSError as error:
        parser.exit(2, f"Cannot write {path}: {error.strerror}.\n")
    return path


def main(sides: dict[str, Any], payload: str, definition: Any = None) -> None:
    if sys.argv[1:] == ["--serve"]:
        serve()
    parser = argparse.ArgumentParser(
        description="Run the stored cases here, and write one file to send back."
    )
    parser.add_argument("-o", "--output", help="a new file; by default it is named after this machine")
    parser.add_argument("--timeout", type=float, default=CASE_SECONDS, help="seconds for one case")
    options, script = parser.parse_args(), Path(sys.argv[0]).absolute()
    path = _output(parser, options.output, script)
    try:
        cases = json.loads(gzip.decompress(base64.b64decode(payload)))
    except Exception:
        parser.exit(2, "The inputs stored in this script are damaged. Ask for it again.\n")

    workers, found = {}, {}
    for name, side in sides.items():
        workers[name] = Worker([sys.executable, str(script), "--serve"], side["backend"], side["device"])
        if (about := workers[name].describe())["status"] != "ok":
            parser.exit(2, f"{side['backend']} does not load, so nothing was recorded. {about['reason']}\n")
        if side["device"] != "cpu" and not about["device_name"]:
            parser.exit(2, f"{side['backend']} finds no {side['device']} device, so nothing was recorded.\n")
        found[name] = {key: side[key] for key in ("backend", "device", "function")}
        found[name].update({key: about[key] for key in ("version", "numpy", "device_name", "blas")})
        print(f"{name}: {side['backend']} {about['version']} {about['device_name']}".strip(), flush=True)

    done, failed = [], 0
    try:
        for case in cases:
            # Stored as this machine read them, so that the other end can see that they are the same bits.
            inputs = [encode(item["dtype"], decode(item)) for item in case["inputs"]]
            results, dtype = {}, case.get("cell", {}).get("dtype")
            for name, side in sides.items():
                source = "\n".join(side["cast"].get(dtype, side["source"]))
                results[name] = workers[name].run(source, inputs, not side["function"], options.timeout)
            done.append({**case, "inputs": inputs, "results": results})
            failed += sum(result["status"] != "ok" for result in results.values())
            if sys.stdout.isatty():
                print(f"{len(done)} of {len(cases)}", end="\r", flush=True)
    except KeyboardInterrupt:
        print("Interrupted; keeping the finished cases.")
    finally:
        for worker in workers.values():
            worker.stop()
    path.write_bytes(packed({**machine(), **system()}, found, done, definition))
    failures = f", with {failed} failed runs and their reasons" if failed else ""
    print(f"Recorded {len(done)} of {len(cases)} cases{failures}. Send back {path}")
