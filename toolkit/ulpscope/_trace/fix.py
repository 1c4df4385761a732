"""The result of `Trace.smallest_fix`."""

from dataclasses import dataclass

from ulpscope._common.result import Message, Result, count, percent


@dataclass(frozen=True, repr=False, eq=False)
class Fix(Result):
    """Errors are counted in roundings, as in the trace."""

    met: bool
    modules: tuple[str, ...]
    # Of a real run with these modules in float32, or with all of them if the target is not met.
    error: float
    # Their part of the values that the model's steps read and write.
    share: float
    # Python that applies the fix to `model`.
    code: str
    runs: int
    notes: tuple[str, ...]
    _target: float
    _before: float
    _dtype: str

    def _message(self) -> Message:
        remarks, target = (
            [f"note: {note}" for note in self.notes],
            f"the target of {self._target:.3g} roundings",
        )
        if self.met and not self.modules:
            answer = f"no module needs float32: an error of {self.error:.3g} meets {target}"
            return Message(answer, remarks=remarks)
        change = f"from {self._before:.3g} to {self.error:.3g} roundings of {self._dtype}"
        rows = [("error", f"{change}, in a real run on these inputs")]
        if not self.met:
            answer = f"no set of modules was found that meets {target}, not even all of them"
            advice = "Raise the target, or run the whole model in float32, with the code between its modules."
            return Message(answer, rows, remarks, advice)
        rows += [
            ("modules", ", ".join(self.modules)),
            ("cost", f"{percent(self.share)} of the values that the model reads and writes"),
            ("search", count(self.runs, "run")),
        ]
        answer = f"keep {count(len(self.modules), 'module')} in float32 to meet {target}"
        return Message(
            answer, rows, remarks, "Print this result's `.code`, and paste it after the model is built."
        )
