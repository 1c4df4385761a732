"""The tightened tolerances as a unified diff, with their evidence above it."""

import difflib
import io
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from ulpscope._common.result import count, printable

from .report import Report
from .tighten import ROOM, Left, Site, loose_sites

_TOLERANCES = ("rtol", "atol", "decimal")
# The tolerances that may follow the two sides by position.
_POSITIONAL = {
    "numpy.testing.assert_allclose": ("rtol", "atol"),
    "numpy.allclose": ("rtol", "atol"),
    "torch.allclose": ("rtol", "atol"),
    "numpy.testing.assert_array_almost_equal": ("decimal",),
}
Number = cst.Float | cst.Integer


def _calls(module: cst.Module) -> dict[str, cst.Call]:
    """Each call by the "line:column" of its end. Python counts columns in bytes, and libcst in characters."""
    lines = io.StringIO(module.code, newline="").readlines()
    positions = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
    ends = {node: span.end for node, span in positions.items() if isinstance(node, cst.Call)}
    return {
        f"{end.line}:{len(lines[end.line - 1][: end.column].encode())}": node for node, end in ends.items()
    }


def _literals(call: cst.Call | None, checker: str) -> dict[str, Number]:
    """The tolerances that the call gives as plain numbers."""
    callee = call and (call.func.attr if isinstance(call.func, cst.Attribute) else call.func)
    if not (call and isinstance(callee, cst.Name) and checker.endswith(f".{callee.value}")):
        raise Left("the checker is called through a wrapper, such as assert_almost_equal, or by another name")
    given = {each.keyword.value: each.value for each in call.args if each.keyword}
    # As a method, torch's allclose has only one side among its arguments.
    may_be_method = checker == "torch.allclose" and not call.func.deep_equals(cst.parse_expression(checker))
    if not (may_be_method or any(each.star == "*" for each in call.args)):
        positional = [each.value for each in call.args if not (each.keyword or each.star)]
        given |= zip(_POSITIONAL.get(checker, ()), positional[2:], strict=False)
    literals = {name: node for name in _TOLERANCES if isinstance(node := given.get(name), Number)}
    if not any(node.evaluated_value or name == "decimal" for name, node in literals.items()):
        raise Left("its tolerance is not a number written in the call")
    return literals


def _written(name: str, value: float) -> Number:
    if name == "decimal":
        if value < 0:
            raise Left("no room to tighten it tenfold")
        return cst.Integer(str(value))
    return cst.Float(f"{value:.0e}".replace("e-0", "e-").replace("e+0", "e"))


class _Replace(cst.CSTTransformer):
    def __init__(self, numbers: Mapping[cst.CSTNode, Number]) -> None:
        self._numbers = numbers

    def leave_Arg(self, original_node: cst.Arg, updated_node: cst.Arg) -> cst.Arg:
        old = original_node.value
        if new := self._numbers.get(old):
            return updated_node.with_changes(value=new.with_changes(lpar=old.lpar, rpar=old.rpar))
        return updated_node


def _diff(name: str, old: bytes, new: bytes) -> Iterator[bytes]:
    # git and patch end a line at LF alone, and a name that holds spaces at a tab.
    before, after = (io.BytesIO(content).readlines() for content in (old, new))
    source, target = (os.fsencode(f"{side}/{name}" + ("\t" if " " in name else "")) for side in "ab")
    for line in difflib.diff_bytes(difflib.unified_diff, before, after, source, target):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


class Patch:
    """Paths are relative to `folder`, where pytest was started."""

    def __init__(self, report: Report, pooled: Mapping[str, Report], folder: Path) -> None:
        self._folder, self._pooled = folder.resolve(), list(pooled)
        self._edited: list[tuple[Site, str]] = []
        self._left: list[tuple[Site, str]] = []
        self._diff: list[bytes] = []
        files = defaultdict(list)
        for site in loose_sites(report, pooled):
            try:
                site.check()
                files[(folder / site.line.rpartition(":")[0]).resolve()].append(site)
            except Left as why:
                self._left.append((site, str(why)))
        for path, sites in sorted(files.items()):
            try:
                self._edit_file(path, sites)
            except Left as why:
                self._left += [(site, str(why)) for site in sites]

    def _edit_file(self, path: Path, sites: list[Site]) -> None:
        if not path.is_relative_to(self._folder):
            raise Left("its file is outside the folder where pytest was started")
        try:
            module = cst.parse_module(source := path.read_bytes())
        except (OSError, SyntaxError, ValueError, cst.ParserSyntaxError) as error:
            raise Left("libcst cannot read its file") from error
        if module.bytes != source:
            raise Left("libcst would change other parts of its file")
        calls = _calls(module)
        numbers: dict[cst.CSTNode, Number] = {}
        for site in sites:
            try:
                numbers |= self._edit_call(site, calls.get(site.key.end))
            except Left as why:
                self._left.append((site, str(why)))
        self._diff += _diff(
            path.relative_to(self._folder).as_posix(), source, module.visit(_Replace(numbers)).bytes
        )

    def _edit_call(self, site: Site, call: cst.Call | None) -> dict[cst.CSTNode, Number]:
        numbers: dict[cst.CSTNode, Number] = {}
        changes = []
        for name, old in _literals(call, site.key.checker).items():
            if (value := site.tightened(name, old.evaluated_value)) != old.evaluated_value:
                numbers[old] = _written(name, value)
                changes.append(f"{name} {old.value} -> {numbers[old].value}")
                if name == "atol" and 0 < site.total.max_expected <= value:
                    changes.append("which zeros still satisfy")
        if not numbers:
            raise site.no_room
        self._edited.append((site, ", ".join(changes)))
        return numbers

    def _summary(self) -> Iterator[str]:
        sites = [site for site, _ in self._edited]
        yield f"tightens {len(sites):,} of {count(len(sites) + len(self._left), 'loose call')}"
        if sites:
            alone = sum(not site.reports for site in sites)
            once = sum(site.total.calls == 1 for site in sites)
            yield f"  the evidence is thin: {alone:,} seen in this run alone, {once:,} in a single comparison"
            for name in self._pooled:
                yield f"  {name} has comparisons for {sum(name in site.reports for site in sites):,} of them"
            yield f"  limits stay at least {ROOM}x every gap seen; other devices or inputs may need more"
            yield "  to cover another machine, give --ulpscope-json=FILE there and --ulpscope-pool=FILE here"
        for why, n in Counter(why for _, why in self._left).most_common():
            yield f"  {n:,} left: {why}"

    def lines(self, path: Path) -> Iterator[str]:
        first, *rest = self._summary()
        yield from (f"the patch {first}", *rest)
        if self._edited:
            yield f"  Review it, then run `git apply {shlex.quote(str(path))}`."
        else:
            yield f"  There is nothing to apply. {path} lists the calls."

    def content(self) -> bytes:
        """git and patch skip the comments before the first file."""
        first, *rest = self._summary()
        notes = [f"This patch from `pytest --ulpscope-tighten` {first}", *rest, ""]
        for site, change in sorted(self._edited, key=_order):
            seen = f"{count(site.total.calls, 'comparison')} in {count(len(site.reports) + 1, 'run')}"
            notes.append(f"{site.line}  {change}; {seen}, gaps up to {site.total.max_abs:.2g}")
        notes += [f"{site.line}  left: {why}" for site, why in sorted(self._left, key=_order)]
        return b"".join([*(f"# {printable(note)}".rstrip().encode() + b"\n" for note in notes), *self._diff])


def _order(entry: tuple[Site, str]) -> tuple[str, int]:
    file, _, line = entry[0].line.rpartition(":")
    return file, int(line)
