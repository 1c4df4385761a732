"""CSV and whitespace text, as programs and spreadsheets in any locale save it."""

import contextlib
import csv
import re
import warnings
from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError, UlpscopeWarning, asking_for
from ulpscope._common.result import printable

from .limits import NoNumbers
from .numbers import is_number, to_values

Row = tuple[int, list[str]]
_COMMENT = re.compile(r"#(?!N/A|NUM!|DIV/0|VALUE!|REF!|NAME\?)|%|//|[|: +]*[-=]{3}[-=|: +]*$")
_MISSING = re.compile(r"n/?a|null|none|#\w[\w/]*[!?]?|<na>|-+|\?", re.I)
_COMMA = re.compile(r"[+-]?[0-9]*,[0-9]+(?:[eE][+-]?[0-9]+)?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}(?:[,.' ][0-9]{3})+(?:[.,][0-9]+)?")
_WHOLE = re.compile(r"[+-]?[0-9]+")
# It takes this many numbers, with as many decimals, to show that a writer gives all one length.
_UNIFORM = 4


def _warn(name: str, text: str) -> None:
    warnings.warn(printable(f"In {name}, {text}."), UlpscopeWarning, stacklevel=2)


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        cells = line.split()
        return [cell.strip('"') for cell in cells] if '"' in line else cells
    cells = line.split(separator)
    if '"' in line:
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _numeric(cell: str) -> bool:
    return is_number(cell) or bool(_COMMA.fullmatch(cell))


def _separator(lines: Sequence[str]) -> str:
    """The separator that turns most of the last lines into numbers. Titles and headers come first."""
    sample = [line[:2000] for line in lines if line.strip(",;\t| ")][-50:]

    def score(separator: str) -> float:
        cells = [cell for line in sample for cell in _cells(line, separator) if cell]
        return sum(map(_numeric, cells)) / (len(cells) or 1)

    present = [each for each in ";\t|," if any(each in line for line in sample)]
    # A comma that could be a decimal one only separates if nothing else does.
    others = [each for each in present if each != ","]
    if any(re.search(r"\d +[-+\d]", line) for line in sample):
        others.append(" ")
    return max([*others, *present, " "], key=score)


def _is_heading(cells: Sequence[str], width: int) -> bool:
    """Whether a row is a title or header. A damaged row of data is not: dropping it would shift the rest."""
    filled = [cell for cell in cells if cell]
    data = [_numeric(cell) or _MISSING.fullmatch(cell) or not re.search(r"[^\W\d]", cell) for cell in filled]
    if filled and re.match(r"\d{1,4}([-/.])\d\d?\1\d{2,4}\b", filled[0]):
        return True
    if len(filled) < width and not any(map(_numeric, filled)) and len(cells) != width:
        return True
    if all(data):
        # A row of units has a dash for each column without one.
        return set(filled) <= {"-"} and width > 1
    if len(filled) < width:
        return True
    return 2 * sum(map(bool, data)) < len(filled) or (filled[0].endswith(":") and len(filled) == 2)


def _split(text: str, name: str) -> tuple[list[Row], list[Row], str, bool]:
    """The headings, the rows, the separator, and whether the file names that."""
    numbered = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip(" ")]
    numbered = [(n, line) for n, line in numbered if not _COMMENT.match(line.lstrip())]
    told = re.fullmatch(r'"?sep=(.)"?', numbered[0][1].strip(" ")) if numbered else None
    tail = [line for _, line in numbered[-1000:]]
    separator = told[1] if told and told[1] in ",;\t| " else _separator(tail)
    rows = [(n, _cells(line, separator)) for n, line in numbered[bool(told) :]]
    bare = [n for n, cells in rows if len(cells) > 1 and not any(cells)]
    rows = [(n, cells) for n, cells in rows if any(cells) or (cells == [""] and '"' in text)]
    last = next((cells for _, cells in reversed(rows) if all(map(_numeric, filter(None, cells)))), None)
    width = sum(map(bool, last or (rows[-1][1] if rows else ())))
    data = (i for i, (_, cells) in enumerate(rows) if cells == [""] or not _is_heading(cells, width))
    first = next(data, len(rows))
    if line := next((n for n in bare if first < len(rows) and n > rows[first][0]), None):
        _warn(name, f"line {line} has only separators and is skipped. For a row of NaN, write nan in it")
    return rows[:first], rows[first:], separator, bool(told)


def _trimmed(headings: list[Row], rows: list[Row]) -> list[Row]:
    """Drop the empty columns that a closing separator or a Markdown table leaves."""
    names = headings[-1:] if headings and len(headings[-1][1]) == len(rows[0][1]) else []
    for end in (-1, 0):
        # An empty column with a name is how pandas saves one of NaN.
        if all(len(cells) > 1 and not cells[end] for _, cells in names + rows):
            for _, cells in names + rows:
                cells.pop(end)
    return rows


def _counts_up(cells: Sequence[str], start: int) -> bool:
    return all(cell == str(n) for n, cell in enumerate(cells, start))


def _without_labels(headings: list[Row], rows: list[Row], name: str) -> list[Row]:
    """Drop the row numbers that pandas and R write, and the column numbers that pandas writes."""
    (line, top), rest = rows[0], rows[1:]
    numbers = bool(rest and any(top)) and _counts_up(top[not top[0] :], 0)
    labelled = all(cells[:1] == [str(n)] and len(cells) == len(top) + 1 for n, (_, cells) in enumerate(rest))
    if numbers and (labelled or not top[0]):
        headings, rows = rows[:1], rest
    elif numbers and not headings and not any(_WHOLE.fullmatch(x) for _, cells in rest for x in cells):
        # Of such numbers, only Python's 2.0 shows that a zero would have been written 0.0.
        if len(top) > 1 or any(row[0].endswith(".0") for _, row in rest):
            _warn(name, f"line {line} is taken for column numbers. If it is data, write 0.0 for its 0")
            return rest
        _warn(name, f"the 0 on line {line} counts as data. If it is the header that pandas writes, delete it")
    names, index = headings[-1][1] if headings else [], [cells[0] for _, cells in rows]
    counted, width = _counts_up(index, 0) or _counts_up(index, 1), len(rows[0][1])
    if len(names) == width > 1 and not names[0] and not counted:
        raise UlpscopeError("its unnamed first column could be row labels or data. Name or delete it")
    if not (counted and names and len(names) - (not names[0]) == width - 1 > 0):
        return rows
    if names[0] and not _counts_up(names, 0):
        _warn(name, "the first column is taken for row numbers, as the header has no name for it")
    return [(n, cells[1:]) for n, cells in rows]


def _check_end(text: str, tokens: Sequence[str], name: str) -> None:
    """Where all other numbers have one length, a shorter last one with no line end may be cut off."""
    tails = [token.lower().partition(".")[2] for token in tokens[-200:-1] if token[-1] not in "nfNF"]
    is_uniform = len(tails) >= _UNIFORM and len(tails[0]) >= _UNIFORM and len({*map(len, tails)}) == 1
    if not is_uniform or text[-1] not in "0123456789.":
        return
    if len(tokens[-1].partition(".")[2]) < len(tails[0]):
        doubt = f"it seems truncated in its last number, {tokens[-1]:.40}. If not, end it with a line break"
        # Without its exponent, a number is wrong altogether.
        if all("e" in tail for tail in tails):
            raise UlpscopeError(doubt)
        _warn(name, doubt)


def _replace_decimal_commas(rows: list[Row], separator: str) -> None:
    """Turns decimal commas into points, unless they could separate thousands."""
    commas = [(n, cell) for n, cells in rows for cell in cells if "," in cell and _COMMA.fullmatch(cell)]
    if not commas:
        return
    line, cell = commas[0]
    if point := next((each for _, cells in rows for each in cells if "." in each and is_number(each)), None):
        raise UlpscopeError(
            f"line {line} has {cell!r:.40}, but {point!r:.40} has a point. Use one decimal mark and no "
            "thousands separators"
        )
    if separator != ";" and all(_GROUPED.fullmatch(each) for _, each in commas):
        raise UlpscopeError(
            f"in {cell!r:.40} on line {line}, the comma could mark decimals or thousands. Save it with "
            "decimal points"
        )
    for _, cells in rows:
        cells[:] = [each.replace(",", ".") if _COMMA.fullmatch(each) else each for each in cells]


def _check_two_columns(text: str, headings: list[Row], rows: list[Row], name: str) -> None:
    """1,5 alone on each line is two integers, or one number with a decimal comma."""
    pairs = [cells for _, cells in rows if len(cells) == 2]
    if ", " in text[-200:] or (headings and len(headings[-1][1]) == 2) or not pairs:
        return
    if any(len(cells) > 2 for _, cells in rows) or not all(_COMMA.fullmatch(",".join(x)) for x in pairs):
        return
    doubt = f"{','.join(pairs[0])!r:.40} could be two integers or one number with a decimal comma"
    doubt += ". Say which with a first line of 'sep=,' or 'sep=;'"
    unlike_integers = any(whole == "-0" or re.match(r"0\d|.*[eE]", rest) for whole, rest in pairs)
    one_name = headings and len(headings[-1][1]) == 1
    if unlike_integers or one_name or all(len(rest) > len(whole) + 1 for whole, rest in pairs):
        raise UlpscopeError(doubt)
    _warn(name, f"two columns are read, but {doubt}")


def _refusal(line: int, column: int, cell: str) -> UlpscopeError:
    place = f"line {line}, column {column}"
    if not cell or _MISSING.fullmatch(cell):
        what = repr(cell[:40]) if cell else "empty"
        return UlpscopeError(f"{place} is {what}, which could be NaN or a missing value. For NaN, write nan")
    hint = ". Save it without thousands separators" if _GROUPED.fullmatch(cell[:100]) else ""
    return UlpscopeError(f"{cell[:40]!r} at {place} is no number{hint}")


def table(text: str, dtype: np.dtype | None, name: str, any_layout: bool) -> Array:
    """A single row or column is one-dimensional. With `any_layout`, rows may differ in length."""
    headings, rows, separator, told = _split(text, name)
    if not rows:
        raise NoNumbers("it holds no rows of numbers")
    if separator == "," and not told:
        _check_two_columns(text, headings, rows, name)
    rows = _without_labels(headings, _trimmed(headings, rows), name)
    _replace_decimal_commas(rows, separator)
    width = len(rows[0][1])
    for line, cells in rows:
        if not all(map(is_number, cells)):
            raise next(_refusal(line, i, cell) for i, cell in enumerate(cells, 1) if not is_number(cell))
        if len(cells) != width and not any_layout:
            lengths = f"line {line} has {len(cells):,} values, but line {rows[0][0]} has {width:,}"
            raise asking_for(f"{lengths}. It is truncated, or needs", "shape")
    _check_end(text, tokens := [cell for _, cells in rows for cell in cells], name)
    values = to_values(tokens, "table", None, dtype, width)
    return values if any_layout or 1 in (width, len(rows)) else values.reshape(len(rows), width)
