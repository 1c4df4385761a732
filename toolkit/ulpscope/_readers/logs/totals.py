"""How many tests a log says have failed, to set against the failures that were recognised."""

import re
from collections import Counter
from dataclasses import dataclass, field

_TOTAL = re.compile(
    r"""(?:={1,200}+[ ])?(?=\d)(?:(?P<pytest>\d{1,9})[ ]failed)?
      (?:(?:,[ ])?\d{1,9}[ ](?:(?!error)[a-z ]){1,30}?){0,12}
      (?:(?:,[ ])?(?P<pytest_errors>\d{1,9})[ ]errors?)?(?:,[ ]\d{1,9}[ ][a-z ]{1,30}?){0,12}
      [ ]in[ ][\d.]{1,12}[ ]?s
    | FAILED[ ]\((?:failures=(?P<unittest>\d{1,9})(?:,[ ])?)?(?:errors=(?P<unittest_errors>\d{1,9}))?
    | (?P<googletest>\d{1,9})[ ]FAILED[ ]TESTS?$
    | \d{1,3}%[ ]tests[ ]passed,[ ](?P<ctest>\d{1,9})[ ]tests?[ ]failed
    | (?P<listed>)FAILED[ ](?:\[[\d.]{1,12}s\][ ])?\S{1,600}?::""",
    re.VERBOSE | re.ASCII,
)


@dataclass
class Totals:
    # Tests with a recognised failure. A failure whose test is not known counts as one.
    recognised: int = 0
    reported: Counter[str] = field(default_factory=Counter)

    def read(self, text: str) -> None:
        if match := _TOTAL.match(text):
            self.reported.update(
                {name: int(n or 1) for name, n in match.groupdict().items() if n is not None}
            )

    @property
    def unrecognised(self) -> int:
        """pytest's list stands in for a total that was cut off. ctest counts the others' programs."""
        n = self.reported
        tests = max(n["pytest"], n["listed"]) + n["pytest_errors"]
        tests += n["unittest"] + n["unittest_errors"] + n["googletest"]
        return max(0, max(tests, n["ctest"]) - self.recognised)
