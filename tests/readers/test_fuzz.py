import itertools

import pytest
from helpers import fuzz


@pytest.mark.parametrize("parser", fuzz.PARSERS)
def test_a_damaged_file_is_read_or_refused_in_one_line(parser, tmp_path):
    assert sum(itertools.islice(fuzz.attempts(parser, 0, tmp_path), 200)) > 0
