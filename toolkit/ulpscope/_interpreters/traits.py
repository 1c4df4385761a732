"""What an operation's name says about it. This is the only place that classifies operations by name."""

import enum
import functools
import re


class Trait(enum.Flag):
    NONE = 0
    # It sorts or selects, so that an index may change at a tie.
    RANKS = enum.auto()
    # Among equal values, the index that it returns is not specified.
    ANY_INDEX = enum.auto()
    # The order of its results is not specified.
    UNORDERED = enum.auto()
    # It factors a matrix, and the factors' signs or bases are not unique.
    DECOMPOSES = enum.auto()
    # It is accurate only relative to its largest result.
    NORMWISE = enum.auto()
    # A default threshold depends on the dtype, so that it computes something else in float64.
    FOLLOWS_DTYPE = enum.auto()
    RANDOM = enum.auto()
    # It rounds the positions at which it interpolates.
    INTERPOLATES = enum.auto()
    AUTOCAST = enum.auto()
    # It multiplies many values, and so may underflow inside.
    LONG_PRODUCT = enum.auto()
    # Mathematics defines its result for an empty input, or leaves that to convention.
    DEFINED_IF_EMPTY = enum.auto()
    OPEN_IF_EMPTY = enum.auto()
    # It tests for equality.
    EQUALITY = enum.auto()


def _one_of(names: str) -> str:
    return f"^({'|'.join(names.split())})$"


# Each table gives the regular expression that is searched for in a name.
# Most frameworks take their names from NumPy and LAPACK, so this table serves any that has none of its own.
_COMMON = {
    Trait.RANKS: r"sort|top_?k|partition|arg(max|min)|^(cum)?(max|min)$|median|kthvalue|^mode$",
    Trait.ANY_INDEX: _one_of("mode cummax cummin"),
    Trait.UNORDERED: r"top_?k|partition|unique",
    Trait.DECOMPOSES: r"(^|_)(eigh?|eigvals|svd|svds|eigsh?|qr|null_space|orth|schur)$",
    Trait.NORMWISE: r"fft|linalg_(?!vector_norm|norm|cross|vecdot)|matrix_exp|"
    + _one_of(r"expm inv inverse solve svd eig\w*"),
    Trait.FOLLOWS_DTYPE: r"matrix_rank|pinv|lstsq|rms_norm|nan_to_num|null_space|\borth\b|^finfo$",
    Trait.RANDOM: "^random_|" + _one_of("rand randn uniform normal gaussian bernoulli"),
    Trait.INTERPOLATES: "^upsample",
    Trait.AUTOCAST: _one_of("autocast"),
    Trait.LONG_PRODUCT: _one_of("prod cumprod det linalg_det"),
    Trait.DEFINED_IF_EMPTY: _one_of("sum prod mm matmul dot bmm"),
    Trait.OPEN_IF_EMPTY: _one_of("mean div divide true_divide var std max min"),
    Trait.EQUALITY: _one_of("eq_* ne_* equal_* not_equal_*"),
}
_TORCH = _COMMON | {
    # The interpreter reports an operation that draws as "random_numbers".
    Trait.RANDOM: "^random_",
}
_TABLES = {"torch": _TORCH}


@functools.cache
def traits_of(framework: str, name: str) -> Trait:
    found = Trait.NONE
    for trait, pattern in _TABLES.get(framework, _COMMON).items():
        if re.search(pattern, name):
            found |= trait
    return found
