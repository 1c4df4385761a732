"""Runs pytest with the plugin, in a process of its own."""

import os
import subprocess
import sys


def run(folder, *options, autoload=False, **extra_variables):
    variables = {name: text for name, text in os.environ.items() if not name.startswith("PYTEST_")}
    if not autoload:
        variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        options = ("-p", "_ulpscope_pytest", *options)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options]
    return subprocess.run(
        command, cwd=folder, env=variables | extra_variables, capture_output=True, text=True
    )
