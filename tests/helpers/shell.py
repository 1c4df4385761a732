"""The command line, and a log to give it."""

import numpy as np
import pytest
from click.testing import CliRunner

from ulpscope._ui.cli import main


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def failure(a, e):
    with pytest.raises(AssertionError) as caught:
        np.testing.assert_allclose(np.float32(a), np.float32(e), rtol=1e-6)
    return f"AssertionError: {caught.value}\n"
