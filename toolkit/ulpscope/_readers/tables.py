"""CSV and whitespace text, as programs and spreadsheets in any locale save it."""

import contextlib
import csv
import re
import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from ulpscope._common.errors import UlpscopeError, UlpscopeWarning, asking_for
from ulpscope._common.result import printable

from .bulk import Body
from .limits import Entries, NoNumbers, Unread
from .numbers import is_number, skipped, to_values

Row = tuple[int, list[str]]
_COMMENT = re.compile(r"#(?!N/A|NUM!|DIV/0|VALUE!|REF!|NAME\?)|%|//|[|: +]*[-=]{3}[-=|: +]*$")
_MISSING = re.compile(r"n/?a|null|none|#\w[\w/]*[!?]?|<na>|-+|\?", re.I)
_COMMA = re.compile(r"[+-]?[0-9]*,[0-9]+(?:[eE][+-]?[0-9]+)?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}(?:[,.' ][0-9]{3})+(?:[.,][0-9]+)?")
_WHOLE = re.compile(r"[+-]?[0-9]+")
# It takes this many numbers, with as many decimals, to show that a writer gives all one length.
_UNIFORM = 4
# A table's layout is judged by this many characters. The rest of a plain one is parsed in bulk.
_HEAD = 2**17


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
    if all(data):
        # A rule under a title, or a row of units with a dash for each column that has none.
        is_rule = len(cells) < width and not re.search(r"\w", "".join(filled))
        return is_rule or (set(filled) <= {"-"} and width > 1)
    if len(filled) < width:
        return True
    if _counts_up(cells[1:], 0) and len(cells) > 2:
        return True
    if width > 1 and all(map(_numeric, filled[-width:])):
        return False
    return 2 * sum(map(bool, data)) < len(filled) or (filled[0].endswith(":") and len(filled) == 2)


def _split(lines: list[str]) -> tuple[list[Row], list[Row], str, bool]:
    """The headings, the rows, the separator, and whether the file names that."""
    numbered = [(n, x) for n, x in enumerate(lines, 1) if x.strip(" ") and not _COMMENT.match(x.lstrip())]
    told = re.fullmatch(r'"?sep=(.)"?', numbered[0][1].strip(" ")) if numbered else None
    tail = [line for _, line in numbered[-1000:]]
    separator = told[1] if told and told[1] in ",;\t| " else _separator(tail)
    rows = [(n, _cells(line, separator)) for n, line in numbered[bool(told) :]]
    rows = [(n, cells) for n, cells in rows if any(cells) or (cells == [""] and '"' in lines[n - 1])]
    last = next((cells for _, cells in reversed(rows) if all(map(_numeric, filter(None, cells)))), None)
    width = sum(map(bool, last or (rows[-1][1] if rows else ())))
    data = (i for i, (_, cells) in enumerate(rows) if cells == [""] or not _is_heading(cells, width))
    first = next(data, len(rows))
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


def _without_labels(headings: list[Row], rows: list[Row], name: str) -> tuple[list[Row], list[str], int]:
    """The rows of data, the columns' names, and 1 if pandas or R has numbered the rows, or else 0."""
    (line, top), rest = rows[0], rows[1:]
    numbers = bool(rest and any(top)) and _counts_up(top[not top[0] :], 0)
    labelled = all(cells[:1] == [str(n)] and len(cells) == len(top) + 1 for n, (_, cells) in enumerate(rest))
    if numbers and (labelled or not top[0]):
        headings, rows = rows[:1], rest
    elif numbers and not headings:
        has_integers = any(_WHOLE.fullmatch(x) for _, cells in rest for x in cells)
        # In one column, only Python's 2.0 shows that a zero would have been written 0.0.
        if not has_integers and (len(top) > 1 or any(row[0].endswith(".0") for _, row in rest)):
            _warn(name, f"line {line} is taken for column numbers. If it is data, write 0.0 for its 0")
            return rest, top, 0
        doubt = "If it is column numbers, the header that pandas writes, delete it"
        _warn(name, f"line {line} counts as data. {doubt}")
    names, index = headings[-1][1] if headings else [], [cells[0] for _, cells in rows]
    counted, width = _counts_up(index, 0) or _counts_up(index, 1), len(rows[0][1])
    if len(names) == width > 1 and (not names[0] or _counts_up(names[1:], 0)):
        if not counted:
            raise UlpscopeError(
                "its first column could be row labels or data. Name each column, or delete it"
            )
        return rows, names[1:], 1
    if counted and len(names) == width - 1 > 0:
        if not _counts_up(names, 0):
            _warn(name, "the first column is taken for row numbers, as the header has no name for it")
        return rows, names, 1
    return rows, names if len(names) == width else [], 0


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


def _check_rows(rows: Iterable[Row], first: Row, any_layout: bool) -> None:
    for line, cells in rows:
        for column, cell in enumerate(cells, 1):
            if is_number(cell):
                continue
            place = f"line {line}, column {column}"
            if not cell or _MISSING.fullmatch(cell):
                what = f"{cell!r:.40}" if cell else "empty"
                raise UlpscopeError(f"{place} is {what}, which could be NaN or missing. For NaN, write nan")
            hint = ". Save it without thousands separators" if _GROUPED.fullmatch(cell[:100]) else ""
            raise UlpscopeError(f"{cell[:40]!r} at {place} is no number{hint}")
        if len(cells) != len(first[1]) and not any_layout:
            lengths = f"line {line} has {len(cells):,} values, but line {first[0]} has {len(first[1]):,}"
            raise asking_for(f"{lengths}. It is truncated, or needs", "shape")


def _check_block(lines: list[tuple[int, str]], separator: str, first: Row, any_layout: bool) -> None:
    """Refuse a bad cell in a long table at once, without parsing all that comes before it."""
    filled = [(n, line) for n, line in lines if line.strip(f" {separator}")]
    rows = [
        (n, _cells(line, separator)[: len(first[1])])
        for n, line in filled
        if not _COMMENT.match(line.lstrip())
    ]
    _replace_decimal_commas(rows, separator)
    _check_rows(rows, first, any_layout)


def _head(text: str) -> str:
    """The first lines of a long text: at least a header and two rows, however wide they are."""
    three = re.match(r"(?:.*\n){3}", text) if len(text) > 2 * _HEAD else None
    return text[: text.find("\n", max(three.end(), _HEAD)) + 1 or None] if three else text


def _passed_over(lines: list[str], used: set[int], start: int, separator: str) -> Entries:
    """The lines that gave no values but may hold some, whichever rule passed them over."""
    rest = [(n, line) for n, line in enumerate(lines, 1) if n not in used]
    # This is how pandas saves a row of NaN.
    bare = [n for n, line in rest if n >= start and set(line.strip(" ")) - {" ", '"'} == {separator}]
    empty = Unread("it has only separators. For a row of NaN, write nan in it", separator)
    return skipped(rest, "is no row of the table") | {f"line {n}": empty for n in bare}


def table(text: str, dtype: np.dtype | None, name: str, any_layout: bool, in_bulk: bool = True) -> Entries:
    """A single row or column is one-dimensional. With `any_layout`, rows may differ in length."""
    head = _head(text) if in_bulk else text
    lines, is_long = head.split("\n"), len(head) < len(text)
    headings, rows, separator, told = _split(lines)
    if is_long and not (rows[1:] and rows[-1][1][0] and re.fullmatch(rf"[-+.\w\s{separator}]*", lines[-2])):
        return table(text, dtype, name, any_layout, in_bulk=False)
    if not rows:
        raise NoNumbers("it holds no rows of numbers")
    if sum(line.startswith("# name: ") for line in lines) > 1:
        raise UlpscopeError("it holds several of Octave's variables. Save each on its own")
    if separator == "," and not told:
        _check_two_columns(text, headings, rows, name)
    top = [*headings, rows[0]]
    rows, names, labels = _without_labels(headings, _trimmed(headings, rows), name)
    _replace_decimal_commas(rows, separator)
    _check_rows(rows, rows[0], any_layout)
    width = len(rows[0][1]) - labels
    body = Body(separator, width, int(rows[-1][1][0]) + 1 if labels else None, dtype)
    if unusual := body.read(text, len(head), len(lines)):
        _check_block(unusual, separator, rows[0], any_layout)
        return table(text, dtype, name, any_layout, in_bulk=False)
    tokens = [cell for _, cells in rows for cell in cells[labels:]] + body.sample
    _check_end(text, tokens, name)
    values = body.completed(to_values(tokens, "table", None, dtype, width))
    found: Entries = {"": values if any_layout or width in (1, values.size) else values.reshape(-1, width)}
    numbering = [n for n, cells in top if names and cells[-len(names) :] == names and _counts_up(names, 0)]
    used = {*numbering, *(n for n, _ in rows)}
    found |= _passed_over(lines, used, headings[-1][0] if names and headings else 0, separator)
    # np.savetxt writes its header as a comment.
    above = lines[rows[0][0] - 2] if rows[0][0] > 1 else ""
    noted = _cells(above[1:], separator) if above.startswith("#") else []
    if not names and len(noted) == width > 1 and not any(map(_numeric, noted)):
        names = noted
    return found | ({"header": Unread("", columns=tuple(names))} if names else {})
