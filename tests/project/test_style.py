"""What keeps the source plain, as far as a parser can see it."""

import ast
import functools
from collections import defaultdict
from pathlib import Path

import ulpscope

PACKAGE = Path(ulpscope.__file__).parent


@functools.cache
def nodes():
    paths = [path.relative_to(PACKAGE) for path in PACKAGE.glob("_*/**/*.py")]
    return [(path, node) for path in paths for node in ast.walk(ast.parse((PACKAGE / path).read_text()))]


def is_truth_value(node):
    is_call = isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("bool", "any", "all")
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    return is_call or is_negation or isinstance(node, ast.Compare)


def is_sequence(node):
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return is_text or isinstance(node, ast.JoinedStr | ast.List | ast.Tuple)


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path, node in nodes():
        if isinstance(node, ast.ClassDef):
            homes[node.name.lstrip("_")].append(str(path))
    assert len(homes) > 100 and not {name: paths for name, paths in homes.items() if len(paths) > 1}


def test_no_text_or_list_is_multiplied_by_a_truth_value():
    products = [(path, n) for path, n in nodes() if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Mult)]
    found = [f"{path}:{n.lineno}" for path, n in products if is_sequence(n.left) and is_truth_value(n.right)]
    assert products and not found
