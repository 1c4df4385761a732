"""Choices among the operators and their parameters."""

import itertools

REPRESENTATIVE = (
    *("sum", "mean", "softmax", "matmul", "matrix_exp", "matrix_rank", "greater_than", "greater_equal"),
    *("unfold", "grid_sample", "prod", "topk", "attention", "cross_entropy", "solve"),
)
SETTINGS = [
    {"mode": mode, "padding_mode": padding, "align_corners": align}
    for mode, padding, align in itertools.product(
        ("bilinear", "nearest"), ("zeros", "border", "reflection"), (True, False)
    )
]
