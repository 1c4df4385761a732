"""The body of a long table, parsed by Arrow."""

from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, format_of, is_integer, round_to

_BLOCK = 2**22
# So many values, evenly spread, show how the table was printed.
_SAMPLED = 20_000


class Body:
    """Rows of `width` plain decimals, after a row number that counts up from `label` if there is one.

    The dtype, the printed digits and every hard rounding are left to `to_values`, which gets a `sample`.
    """

    def __init__(self, separator: str, width: int, label: int | None, dtype: np.dtype | None) -> None:
        self._separator, self._width, self._label, self._dtype = separator, width, label, dtype
        self._blocks: list[Array] = []
        self._picked: list[Array] = []
        self._rows = 0
        self.sample: list[str] = []

    def read(self, text: str, start: int, line: int) -> list[tuple[int, str]]:
        """Returns the numbered lines of the first block that is not so plain, if there is one."""
        while start < len(text):
            block = text[start : text.find("\n", start + _BLOCK) + 1 or None]
            try:
                self._add(block, _SAMPLED * len(block) // len(text) // self._width)
            except ValueError:
                return list(enumerate(block.split("\n"), line))
            start, line = start + len(block), line + block.count("\n")
        return []

    def _add(self, block: str, spread: int) -> None:
        import pyarrow as pa
        import pyarrow.compute

        pc: Any = pyarrow.compute
        lines = pc.ascii_trim(pc.split_pattern(pa.array([block]), "\n").flatten(), " ")
        if not len(lines := lines.filter(pc.not_equal(lines, ""))):
            return
        lines, skip = pc.ascii_rtrim(lines, self._separator), int(self._label is not None)
        cells = (
            pc.ascii_split_whitespace(lines)
            if self._separator == " "
            else pc.split_pattern(lines, self._separator)
        )
        tokens = pc.ascii_trim_whitespace(cells.flatten())
        if (cells.value_lengths().to_numpy() != self._width + skip).any():
            raise ValueError("the rows differ in length")
        x = tokens.cast(pa.float64()).to_numpy().reshape(len(lines), -1)
        if self._label is not None and (x[:, 0] != np.arange(len(x)) + self._rows + self._label).any():
            raise ValueError("the row numbers do not count up")

        def where(pattern: str) -> Array:
            return pc.match_substring_regex(tokens, pattern).to_numpy(False).reshape(len(x), -1)[:, skip:]

        x = x[:, skip:]
        size = np.abs(np.nan_to_num(x, posinf=0, neginf=0))
        hard = np.isinf(x) & where(r"\d") if np.isinf(x).any() else np.zeros(x.shape, bool)
        if size.max() >= 2**53:
            hard |= where(r"^[-+]?\d{16,}$")
        if self._dtype is not None and is_integer(self._dtype):
            hard |= where(r"[^-+\d.]|\.\d*[1-9]")
        elif self._dtype is not None:
            hard |= size / format_of(self._dtype).ulp(size) % 1 == 0.5
        lengths = pc.binary_length(tokens).to_numpy().reshape(len(x), -1)[:, skip:]
        extremes = (size, -np.where(size > 0, size, np.inf), -np.nan_to_num(x), lengths, where(r"[^-+\d]"))
        rows = [*np.flatnonzero(hard.any(1)), *(each.argmax() // self._width for each in extremes)]
        picked = np.union1d(rows, np.linspace(len(x) - 1, 0, spread + 1, dtype=int))
        self.sample += [token.strip() for row in cells.take(picked).to_pylist() for token in row[skip:]]
        self._blocks.append(x.copy())
        self._picked.append(picked + self._rows)
        self._rows += len(x)

    def completed(self, exact: Array) -> Array:
        """All values, given those of the head and the sample, whose dtype and printing they take."""
        head = exact.size - len(self.sample)
        values = np.empty_like(exact, shape=head + self._rows * self._width)
        values[:head], body = exact[:head], values[head:].reshape(-1, self._width)
        start = 0
        while self._blocks:
            x = self._blocks.pop(0)
            with np.errstate(all="ignore"):
                body[start : start + len(x)] = x if is_integer(exact.dtype) else round_to(x, exact.dtype)
            start += len(x)
        body[np.concatenate([np.zeros(0, int), *self._picked])] = exact[head:].reshape(-1, self._width)
        return values
