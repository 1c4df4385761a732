"""What an operation's name says about it. This is the only place that classifies operations by name."""

import enum
import functools
import re


class Trait(enum.Flag):
    NONE = 0
    RANKS = enum.auto()  # It sorts or selects, so an index may change at a tie.
    SELECTS = enum.auto()  # It ranks in order to choose, so later steps may jump at a near tie.
    ANY_INDEX = enum.auto()  # Among equal values, it may return the index of any.
    UNORDERED = enum.auto()  # The order of its results is not specified.
    DECOMPOSES = enum.auto()  # It factors a matrix, and the factors' signs or bases are not unique.
    KEYED = enum.auto()  # Its first operand is needed to check the indices or factors that it returns.
    NORMWISE = enum.auto()  # It is accurate only relative to its largest result.
    FOLLOWS_DTYPE = enum.auto()  # A default threshold depends on the dtype, and so differs in float64.
    RANDOM = enum.auto()
    INTERPOLATES = enum.auto()  # It rounds the positions at which it interpolates.
    ADDS = enum.auto()  # It adds or subtracts two tensors, which may cancel.
    LONG_PRODUCT = enum.auto()  # It multiplies many values, and so may underflow inside.
    DEFINED_IF_EMPTY = enum.auto()  # Mathematics defines its result for an empty input.
    OPEN_IF_EMPTY = enum.auto()  # Only convention does.
    EQUALITY = enum.auto()  # It tests for equality.
    COSTLY = enum.auto()  # Each result takes about a row's worth of work.
    CONTRACTS = enum.auto()  # It sums products of two operands, which a kernel may quantise.
    # The rest are known for torch only.
    EXPOSES = enum.auto()  # It lets code outside torch read and write a tensor's memory.
    COPIES_OUT = enum.auto()  # It copies tensors without an operation that could be followed.
    MAY_DRAW = enum.auto()  # It is random if torch tags it so. Attention is tagged even without dropout.
    VIEW = enum.auto()  # It returns a view, though its schema does not say so.
    COPIES = enum.auto()  # It only copies elements.
    BLANK = enum.auto()  # It leaves its result uninitialized.
    FILLS = enum.auto()  # Its result is a constant, whatever tensors it is given.
    SHAPE_ONLY = enum.auto()  # It reads only a shape or a dtype from its first argument.
    CASTS = enum.auto()  # It can turn whole numbers into floats.
    JUMPS = enum.auto()  # Its result is discontinuous.
    MULTIPLIES_MATRICES = enum.auto()  # In any way, so its sums may cancel.
    PLAIN_MATMUL = enum.auto()  # Its last two operands are the factors.
    CONVOLUTION = enum.auto()
    ATTENTION = enum.auto()
    KEEPS_RELATIVE_ERROR = enum.auto()  # An error that stands out in its result was made earlier.
    EXTRA_RESULTS = enum.auto()  # All results but the first are for the backward pass.
    NOT_UNIQUE = enum.auto()  # Float64 may rightly give other signs, pivots or thresholds.


def _one_of(names: str) -> str:
    """Any of these names, or its in-place variant."""
    return f"^({'|'.join(names.split())})_?$"


# A table gives, for each trait, the regular expression to search for in a name. Most frameworks take their
# names from NumPy and LAPACK, so this one serves any framework that has no table of its own.
_COMMON = {
    Trait.RANKS: r"sort|top_?k|partition|arg(max|min)|^(cum)?(max|min)$|median|kthvalue|^mode$",
    Trait.SELECTS: r"top_?k|^arg(max|min|sort|partition)$",
    Trait.ANY_INDEX: r"^(mode|cummax|cummin)$",
    Trait.UNORDERED: r"top_?k|partition|unique",
    Trait.DECOMPOSES: r"(^|_)(eigh?|eigvals|svd|svds|eigsh?|qr|null_space|orth|schur)$",
    Trait.KEYED: r"^(arg|eig|svd|qr)",
    Trait.NORMWISE: r"fft|linalg_(?!vector_norm|norm|cross|vecdot)|matrix_exp"
    r"|^(expm|inv|inverse|solve|svd|eig\w*)$",
    Trait.FOLLOWS_DTYPE: r"matrix_rank|pinv|lstsq|nan_to_num|null_space|\borth\b|^finfo$",
    Trait.RANDOM: r"^random_|^(rand|randn|uniform|normal|gaussian|bernoulli)$",
    Trait.INTERPOLATES: r"^_?upsample",
    Trait.ADDS: _one_of("add subtract sub"),
    Trait.LONG_PRODUCT: r"^(prod|cumprod|det|linalg_det)$",
    Trait.DEFINED_IF_EMPTY: r"^(sum|prod|mm|matmul|dot|bmm)$",
    Trait.OPEN_IF_EMPTY: r"^(mean|div|divide|true_divide|var|std|max|min)$",
    Trait.EQUALITY: _one_of("eq ne equal not_equal"),
    Trait.COSTLY: _one_of("einsum dot tensordot convolve"),
    Trait.CONTRACTS: r"mm$|matmul|dot|einsum|linear|attention|conv(\d|ol)",
}
_TORCH = _COMMON | {
    Trait.KEYED: _one_of("sort topk argmax argmin max min median _linalg_(eigh|svd) linalg_(eig|qr)"),
    Trait.RANDOM: r"^random_",  # promotion reports any operation that draws as "random_numbers"
    Trait.COSTLY: r"mm|attention|convolution|dist|linalg",
    Trait.EXPOSES: _one_of("numpy __array__ data_ptr __dlpack__"),
    Trait.COPIES_OUT: _one_of("tensor as_tensor asarray new_tensor __deepcopy__"),
    Trait.MAY_DRAW: r"rand|bernoulli|normal|uniform|multinomial|poisson|exponential|native_dropout",
    Trait.VIEW: _one_of("_unsafe_view unsafe_split unsafe_split_with_sizes"),
    Trait.COPIES: _one_of("embedding index index_select gather clone cat stack repeat"),
    Trait.BLANK: r"^(new_)?empty",
    Trait.FILLS: r"^(empty|zeros|ones|full|new_|lift_fresh)",
    Trait.SHAPE_ONLY: r"^new_|_like$|^(copy|fill|zero)_$",
    Trait.CASTS: r"^(_to_copy|copy_|arange)$",
    Trait.JUMPS: "^fake_q|"
    + _one_of("floor(_divide)? ceil round rint trunc sign sgn frac remainder fmod heaviside"),
    Trait.ADDS: _one_of("add sub rsub"),
    Trait.MULTIPLIES_MATRICES: r"mm(?!a)",
    Trait.PLAIN_MATMUL: r"^(mm|bmm|mv|dot|addmm|baddbmm|addmv|addbmm)$",
    Trait.CONVOLUTION: r"convolution",
    Trait.ATTENTION: r"attention",
    Trait.KEEPS_RELATIVE_ERROR: _one_of(
        "mul div sqrt rsqrt reciprocal pow neg abs addcdiv sum mean clone cat _to_copy index gather "
        "nll_loss_forward"
    ),
    Trait.EXTRA_RESULTS: r"_norm|attention|loss|dropout|rnn|log_sigmoid|embedding_bag",
    Trait.NOT_UNIQUE: r"^(_linalg_(svd|eigh)$|linalg_(eig|qr|lu|ldl|pinv|lstsq|matrix_rank)|geqrf|nextafter)",
}
_TABLES = {"torch": _TORCH}


@functools.cache
def traits_of(framework: str, name: str) -> Trait:
    found = Trait.NONE
    for trait, pattern in _TABLES.get(framework, _COMMON).items():
        if re.search(pattern, name):
            found |= trait
    return found
