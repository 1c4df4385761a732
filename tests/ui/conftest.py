import pytest
from helpers.lab import browsing, serving


@pytest.fixture(scope="session")
def lab_server(tmp_path_factory):
    """One server, whose one kernel keeps its imports and variables from test to test."""
    folder = tmp_path_factory.mktemp("lab")
    with serving(folder) as address:
        yield address, folder


@pytest.fixture(scope="module")
def lab(lab_server):
    """Playwright holds an event loop open, which must not outlast the browser tests."""
    with browsing(*lab_server) as lab:
        yield lab
