"""Finds where each failure starts and ends, which test it is from, and whether it is a repeat."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ulpscope._common import text
from ulpscope._common.result import printable

from .block import Block
from .failure import Failure
from .prefixes import Line, bare, uncoloured
from .standalone import StandaloneBlock
from .totals import Totals
from .wordings import OPENERS, SEQUELS, Slot, Wording, mentions_failure, phrases

LONGEST_LINE = 1_000_000
# These bound the memory: writers and failures in hand, lines that one is held for, and test names.
_WRITERS, _HELD, _REACH, _NAMES = 1000, 256, 2000, 200_000
# For how many lines these apply: a doctest's prompt, a frame in JAX's test helpers, and a line of
# pytest's summary, alone and among the lines of other processes.
_DOCTEST_REACH, _JAX_REACH, _SUMMARY_REACH, _SHARED_SUMMARY_REACH = 30, 200, 5, 200
# pytest lists a docstring with at least this indent.
_DOCSTRING_INDENT = 8

_NOTABLE = re.compile(
    rf"{OPENERS}|FAIL|ERROR|Ran |Captured|_ |===|>>> |The above|During handling|_util\.py|RUN  |  OK | failed"
    r"|\d errors? in "
)
_LANDMARK = re.compile(
    r"""(?:_{1,200}+[ ](?P<report>(?!_[ ]).{1,1000})[ ]_{1,200}$)
    | (?:FAILED[ ](?:\[[\d.]{1,12}s\][ ])?|ERROR[ ]|SUBFAILED.{0,200}?[\])][ ])
      (?P<summary>[^\s:]{1,300}+(?::[^\s:]{1,300}+)?::[^\s\[]{1,300}+(?:\[.{0,1000}?\])?)[ ]-[ ]
    | (?:FAIL|ERROR):[ ](?P<unittest>\w{1,300}[ ]\([\w.]{1,600}\).{0,200})
    | \[[ ]RUN[ ]{1,8}\][ ](?P<googletest>\S{1,600})
    | (?P<captured>-{1,200}+[ ]Captured[ ])
    | (?P<chained>During[ ]handling[ ]of[ ]the[ ]above|The[ ]above[ ]exception[ ]was)
    | (?P<session>={3,200}+[ ]test[ ]session[ ]starts)
    | (?P<end>={3}|Ran[ ]\d{1,9}[ ]test|FAILED[ ](?!\|)|\[[ ]{1,8}(?:OK|FAILED)[ ]{1,2}\])
    | (?P<boundary>Traceback[ ]\(most|\[[Pp]ass\]|(?:GPU[ \d]{1,30}|Worker[ \w:]{1,30})?test[ ]begin:)""",
    re.VERBOSE | re.ASCII,
)
_RAISED = re.compile(r"Error:(?<=\wError:)|Exception:")
_LOCATION = re.compile(r"[^\s:]{1,300}+(?::[^\s:]{1,300})?(?<=\.py):\d{1,9}: ")
_TOLERATED = re.compile(r"=+ (XFAILURES|XPASSES|PASSES) =")
_SUBTEST = re.compile(r" [\[(]")
_VARIABLE = re.compile(r"\w{1,100}+ {1,20}+= ")
_JAX = re.compile(r"jax[/\\](?:_src[/\\])?(?:public_)?test_util\.py")
_BREAK = re.compile(r"(?:\\{1,2}r)?\\{1,2}n")


@dataclass
class _WriterState:
    """Where one job, ctest test or rank has got to."""

    run: tuple[str, int]  # its name, and the line where its pytest session began
    test: str | None = None
    place: str = ""  # the last landmark: "report", "captured", "summary", "unittest" or "googletest"
    since: int = 0  # the line of that landmark
    margin: int = 0  # and its indent
    spent: bool = False  # its failure has been read, so what follows may be from elsewhere
    doctest: int = -_REACH  # the line of the last ">>>" in a source listing
    jax: int = -_REACH  # the line of the last frame in JAX's test helpers
    chained: bool = False
    section: str = ""  # pytest's heading, if the tests below it did not fail the run
    open: Block | None = None
    last: Block | None = None  # while it is held
    figures: int | None = None  # those of the last failure
    counted: str | None = None  # the test of the last failure

    def enter(self, place: str = "", test: str | None = None, number: int = 0, margin: int = 0) -> None:
        self.place, self.test, self.since, self.margin = place, test, number, margin
        self.spent = self.chained = False


class _Scanner:
    def __init__(self, totals: Totals) -> None:
        self.totals = totals
        self.writers: dict[str, _WriterState] = {}
        self.held: deque[tuple[Block, _WriterState]] = deque()
        self.open = 0
        self.reported: set[int] = set()  # tests with a failure, which pytest's summary will repeat
        self.unnamed: Counter[int] = Counter()  # the figures of failures whose test is not known
        self.spare = 0  # how many of those no summary line has matched yet

    def read(self, number: int, line: Line, nested: bool = False) -> None:
        if not (text := line.text):
            return
        writer = self.writers.get(line.writer) or self.new_writer(line.writer)
        landmark = _LANDMARK.match(text)
        if not landmark and not line.raised and self.is_source(writer, number, line):
            return
        if not line.raised:
            self.totals.read(text)
        if writer.open and not writer.open.located and _LOCATION.match(text):
            self.close(writer)  # pytest ends with a location, and `--tb=line` repeats the message behind it
            return
        if not nested and "\\n" in text and mentions_failure(text):
            keep = landmark.end() if landmark and landmark.lastgroup == "summary" else 0
            first, *rest = _BREAK.split(text[keep:].replace('\\"', '"'))
            self.read(number, line._replace(text=text[:keep] + first.rstrip()), True)
            for part in map(bare, rest):
                self.read(number, part._replace(writer=line.writer + part.writer), True)
            return
        if landmark:
            self.arrive(writer, landmark, number, line.indent)
            text = text[landmark.end() :]
        elif writer.open and writer.open.part > Slot.CASE and _RAISED.search(text, 0, 600):
            self.close(writer)
        if "_util.py" in text and _JAX.search(text):
            writer.jax = number
        if writer.open and writer.open.follow(text):
            return
        known = False
        for wording, match, after in phrases(text):
            known = True
            if writer.open and not writer.open.accepts(wording):
                if wording.part == Slot.DETAIL:
                    continue
                self.close(writer)
            if not writer.open and wording.opens:
                self.begin(writer, number, line, wording)
            if writer.open:
                writer.open.take(wording, match, after)
        if writer.open and not known and not writer.open.skip(text):
            self.close(writer)

    def new_writer(self, name: str) -> _WriterState:
        if len(self.writers) >= _WRITERS:
            self.close(self.writers.pop(next(iter(self.writers))))
        return self.writers.setdefault(name, _WriterState((name, 0)))

    def is_source(self, writer: _WriterState, number: int, line: Line) -> bool:
        """pytest lists source and arguments, and docstrings there hold examples of failure messages."""
        in_docstring = line.indent >= _DOCSTRING_INDENT
        if in_docstring and line.text.startswith(">>> "):
            writer.doctest = number
        if writer.place == "report":
            if _VARIABLE.match(line.text):
                return True
            if line.indent == writer.margin + 2 and line.text.startswith("comparison failed"):
                return False  # --tb=native indents the explanation of an assert, and does not mark it
            listed = not writer.open and (not writer.spent or line.text[0] in "'\"")
            return listed and line.indent >= writer.margin + 2
        return not writer.open and in_docstring and number - writer.doctest < _DOCTEST_REACH

    def arrive(self, writer: _WriterState, landmark: re.Match[str], number: int, indent: int) -> None:
        self.close(writer)
        kind = landmark.lastgroup or ""
        if kind == "chained":
            writer.chained, writer.spent = True, False
        elif kind == "captured":
            writer.place = "captured" if writer.place else ""
        elif kind in ("report", "summary", "unittest", "googletest"):
            writer.enter(kind, printable(landmark[kind]), number, indent)
            writer.jax, writer.last, writer.figures = -_REACH, None, None
        elif kind != "boundary" or writer.place == "summary":
            writer.enter()
        if landmark[0].startswith("==="):
            writer.section = heading[1] if (heading := _TOLERATED.match(landmark.string)) else ""
        if kind == "session":
            writer.run = (writer.run[0], number)
            if len(self.writers) == 1:
                self.unnamed, self.spare = Counter(), 0

    def begin(self, writer: _WriterState, number: int, line: Line, wording: Wording) -> None:
        if writer.place == "summary":
            reach = _SHARED_SUMMARY_REACH if line.writer else _SUMMARY_REACH
            stale = writer.spent or number - writer.since > reach
        else:
            stale = writer.spent and writer.place not in ("captured", "googletest") and not line.raised
        if stale:
            writer.enter()
        kind = StandaloneBlock if wording.tool in SEQUELS else Block
        writer.open = kind(number, writer.test, located=bool(_LOCATION.match(line.text)))
        if kind is Block and number - writer.jax < _JAX_REACH:
            writer.open.tools.add("jax")
        if writer.section:
            writer.open.seen["section"] = writer.section
        writer.jax = -_REACH
        self.held.append((writer.open, writer))
        self.open += 1

    def close(self, writer: _WriterState) -> None:
        if not (block := writer.open):
            return
        writer.open = None
        self.open -= 1
        if not block.is_failure or self.is_repeat(writer, block):
            block.line = 0
        else:
            if not writer.section:
                self.totals.recognised += block.test is None or block.test != writer.counted
            writer.last, writer.counted = block, block.test
        writer.chained, writer.spent = False, True

    def is_repeat(self, writer: _WriterState, block: Block) -> bool:
        previous, figures = writer.figures, block.figures()
        writer.figures = figures
        if (writer.chained or writer.place not in ("", "googletest")) and previous == figures:
            if writer.last:  # an exception raised from another may add the inputs
                writer.last.seen = block.seen | writer.last.seen
            return True
        if writer.place != "summary":
            if block.test and len(self.reported) < _NAMES:
                title = block.test.removeprefix("ERROR at setup of ").removeprefix("ERROR at teardown of ")
                self.reported |= {hash((writer.run, each)) for each in (title, _SUBTEST.split(title)[0])}
            elif not block.test:
                self.spare += 1
                if len(self.unnamed) < _NAMES:
                    self.unnamed[figures] += 1
            return False
        path, bracket, parameters = (block.test or "").partition("[")
        title = path.partition("::")[2].replace("::", ".") + bracket + parameters
        if hash((writer.run, title)) in self.reported or len(self.reported) >= _NAMES:
            return True
        # Unless pytest runs in CI, its summary keeps only the first line of a message.
        if self.spare and (self.unnamed[figures] or block.part <= Slot.TITLE):
            self.spare -= 1
            self.unnamed[figures] = max(self.unnamed[figures] - 1, 0)
            return True
        return False

    def release(self, number: float) -> Iterator[Failure]:
        """The failures that no later line can add to, in the order of their first lines."""
        while self.held:
            block, writer = self.held[0]
            if block is writer.open or block is writer.last:
                if number - block.line < _REACH and len(self.held) <= _HELD:
                    return
                if block is writer.open:
                    self.close(writer)
                if block is writer.last:
                    writer.last = None
            self.held.popleft()
            if block.line:
                yield block.failure()


def failures(
    source: text.Source, on_cut: Callable[[int], object] | None = None, totals: Totals | None = None
) -> Iterator[Failure]:
    """Each failure in a log, in bounded memory. `on_cut` gets the number of each over-long line."""
    scanner = _Scanner(totals or Totals())
    with text.reading(source.name), source.open() as stream:
        lines = text.lines(text.decoded(stream), LONGEST_LINE, keepends=True)
        for number, (raw, whole) in enumerate(lines, 1):
            ended = raw.endswith("\n")
            if not whole and on_cut:
                on_cut(number)
            raw = uncoloured(raw.removesuffix("\n"))
            if scanner.open or _NOTABLE.search(raw):
                unsure = not ended and raw[-1:] in tuple("0123456789.")
                line = bare(raw if whole else raw + "...")
                scanner.read(number, line)
                writer = scanner.writers.get(line.writer)
                # An excerpt seldom has a last line end, so the number stands, with a warning.
                if unsure and writer and writer.open and not writer.open.foreign and not writer.open.arrays:
                    writer.open.seen["ends"] = printable(line.text[-40:])
            if scanner.held:
                yield from scanner.release(number)
    yield from scanner.release(float("inf"))
