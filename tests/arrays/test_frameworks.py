"""The adapters, here and as text for other interpreters."""

import ast
import collections
import shutil
from pathlib import Path

import ulpscope as us
from ulpscope._sides.worker import program

ADAPTER = """
from .base import Framework

class Statistics(Framework):
    name, imports, distributions = "statistics", ("statistics",), ("statistics",)

    def version(self):
        return "1"
"""
USE = """
import numpy as np, ulpscope as us
for place in ("statistics", "local:statistics"):
    print(us.on(place, "statistics:fmean")(np.array([1.0, 2.0])))
"""


def test_the_text_is_python_3_8_and_defines_no_name_twice():
    tree = ast.parse(program("client", "recorder"), feature_version=(3, 8))
    names = collections.Counter(node.name for node in tree.body if hasattr(node, "name"))
    assert max(names.values()) == 1


def test_one_new_file_adds_a_framework(tmp_path, python):
    package = shutil.copytree(Path(us.__file__).parent, tmp_path / "ulpscope")
    (package / "_arrays/frameworks/statistics.py").write_text(ADAPTER)
    assert python("-c", USE).stdout.split() == ["1.5", "1.5"]
