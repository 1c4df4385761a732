import matplotlib
import numpy as np
import pytest
from hypothesis import settings

from ulpscope._backends import library

matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def paddle():
    try:
        return library("paddle")
    except ValueError as error:
        pytest.skip(str(error))


@pytest.fixture
def original():
    """The input of Paddle's matrix_exp test."""
    return np.random.RandomState(123).random((5, 5))


@pytest.fixture
def flush_to_zero():
    """Call it to switch flushing on, once the test has built its subnormals."""
    import torch

    yield lambda: torch.set_flush_denormal(True) or pytest.skip("this processor cannot flush subnormals")
    torch.set_flush_denormal(False)
