"""How many digits a printer kept, judged from its text alone. In doubt, the fewer."""

import re
import warnings
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from ulpscope._arrays.formats import Array, format_of
from ulpscope._arrays.printed import Printing
from ulpscope._common.errors import UlpscopeWarning

# %g, C++ streams and NumPy's assertion messages all keep this many.
_USUAL_DIGITS = 6
# With this many digits a float64 is exact. JSON writers give the shortest exact form, often one fewer.
_ALL_DIGITS = 17
# Up to this many digits may well be typed by hand. They count as rounded only if enough numbers share
# their length: a few with two decimals or more, and otherwise many.
_SHORT, _FEW, _MANY = 2, 3, 8
_PLAIN = re.compile(r"[+-]?([0-9]*)(?:\.([0-9]*))?(?:e([+-]?[0-9]+))?")


class _Spelling(NamedTuple):
    token: str
    digits: int
    decimals: int
    # It ends in a zero that says nothing, unlike Python's 1.0.
    padded: bool


def _spellings(tokens: Sequence[str]) -> list[_Spelling]:
    """Of the decimal numbers among `tokens`."""
    found = []
    for match in filter(None, map(_PLAIN.fullmatch, tokens)):
        whole, fraction, exponent = match.groups("")
        digits, padded = len((whole + fraction).lstrip("0")), len(fraction) > 1 and fraction[-1] == "0"
        found.append(_Spelling(match[0], digits, len(fraction) - int(exponent or 0), padded))
    return found


def _is_fixed(seen: Sequence[_Spelling]) -> bool:
    return len({each.decimals for each in seen}) == 1 and not any("e" in each.token for each in seen)


def _is_exact(each: _Spelling) -> bool:
    """A rounded number is seldom a binary fraction, unless it is large enough to be whole."""
    large = each.digits > _SHORT and "e" in each.token
    large |= each.digits == _USUAL_DIGITS and "." not in each.token
    return not large and Decimal(each.token) == Decimal(float(each.token))


def _of_one_format(seen: Sequence[_Spelling], style: str, typed: bool) -> Printing | None:
    if not seen:
        return None
    lengths = [each.digits for each in seen]
    digits, decimals = max(*lengths, 1), max(each.decimals for each in seen)
    cut_short = _is_fixed(seen) and min(lengths) < _ALL_DIGITS and len(seen) > 1
    enough_digits = _ALL_DIGITS - 1 if style == "json" else _ALL_DIGITS
    if style != "pasted" and digits >= enough_digits and not cut_short:
        return None
    # A printer that rounds leaves most numbers at its full length.
    full = sum(each.digits == digits or each.decimals == decimals for each in seen if each.digits)
    nonzero = sum(map(bool, lengths))
    enough_numbers = _FEW if decimals > 1 and style != "json" else _MANY
    rounded = 2 * full > nonzero and (digits > _SHORT or nonzero >= enough_numbers)
    rounded |= style == "pasted" and (digits > _SHORT or decimals > 1)
    rounded |= style == "table" and digits >= _USUAL_DIGITS
    exact = all(map(_is_exact, seen))
    if any(each.padded for each in seen) or (rounded and not exact):
        return Printing(digits, decimals, typed)
    if style == "pasted" or (style == "table" and not exact):
        return Printing(max(digits, _USUAL_DIGITS), max(decimals, _USUAL_DIGITS), typed)
    return None if exact else Printing(None, None, typed)


def printing_in(tokens: list[str], style: str, typed: bool, is_complex: bool, width: int) -> Printing | None:
    """None if the text is exact. `style` is "pasted", "table" or "json"."""
    # Real and imaginary parts are formatted apart, and so may be the columns of a table.
    step = 2 if is_complex else width if len(tokens) >= _FEW * width else 1
    groups = [_spellings(tokens[start::step]) for start in range(step)]
    uneven = any(len({len(each.token.partition(".")[2]) for each in seen}) > 1 for seen in groups)
    if uneven and not is_complex:
        groups = [[each for seen in groups for each in seen]]
    found = [(seen, each) for seen in groups if (each := _of_one_format(seen, style, typed))]
    if not (lossy := [(seen, each.digits or 0, each.decimals or 0) for seen, each in found if each.digits]):
        return found[0][1] if found else None
    digits = [n for seen, n, _ in lossy if not _is_fixed(seen)] or [max(n for _, n, _ in lossy)]
    decimals = [n for seen, _, n in lossy if not all("e" in each.token for each in seen)]
    return Printing(min(digits), min(decimals or [max(n for *_, n in lossy)]), typed)


def check_holds(tokens: Sequence[str], values: Array, dtype: np.dtype) -> None:
    """Warns if the text has digits that no value of `dtype` would print."""
    enough = format_of(dtype).precision * 0.302 + 2  # decimal digits per bit, rounded up
    for token, value in zip(tokens[:1000], values.tolist(), strict=False):
        for each in _spellings([token]) if dtype.name not in ("float64", "complex128") else ():
            if each.digits > enough and abs(float(token) - value) > 10.0 ** min(-each.decimals, 300):
                text = f"{token:.40} has more digits than {dtype} holds, and was rounded to that dtype."
                warnings.warn(text, UlpscopeWarning, stacklevel=2)
                return
