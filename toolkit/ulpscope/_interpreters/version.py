"""What a trace needs of a version that does not run as eager torch. `_trace/runtimes` uses it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError

# A version's results: a list in torch's order, or a dict whose keys may be those of torch's result.
Results = Sequence[Array] | dict[str, Array]


@dataclass(frozen=True)
class RunPart:
    """One array that a run made: a node's or an equation's result, or what enters or leaves a layer."""

    op: str
    value: Array
    # The very arrays that it was computed from, where they are known.
    inputs: Sequence[Array] = ()
    # The path of the torch module whose own code makes it. "" is the outermost code, and None is unknown.
    module: str | None = None
    # The paths of the torch modules that take it as an input, and of those that return it.
    enters: Sequence[str] = ()
    leaves: Sequence[str] = ()
    # Where the user finds it: a line of code or a node's name.
    source: str = ""
    # What its definition gives in float64 for inputs like its own, or None if that cannot be computed.
    exact: Callable[[list[Array]], Array | None] | None = None


# Is shown each part as it is made. What it returns, unless None, replaces the part's value in that run.
Observer = Callable[[RunPart], Array | None]


class Version:
    """A model with its inputs. A method that cannot do its job raises an `UlpscopeError` that says why."""

    # As in "the ONNX graph".
    name: str

    def run(self) -> Results:
        """The real run, as the user would make it."""
        raise NotImplementedError

    def observe(self, see: Observer) -> Results:
        """Run part by part. Each call must show the same parts in the same order."""
        raise NotImplementedError

    def optimised(self) -> "Version | None":
        """What the runtime rewrites this version into for the real run, if that can be observed too."""
        return None

    def describe(self, module: str) -> tuple[str, str] | None:
        """What its own definition shows to differ from this torch module: a detail and a phrase.

        The detail is "different weights" or "different code". The phrase is like "its weight is transposed".
        """
        return None


class Port(Version):
    """A function of another framework. It gets the torch model's arguments, with tensors of its own."""

    def __init__(self, function: Any, args: Any, kwargs: Any) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except UlpscopeError:
            raise
        except Exception as error:
            raise UlpscopeError(
                f"On the torch model's inputs, {self.name} raised {type(error).__name__}: {error}\n"
                "If it takes others, as with channels last, convert them in a function around it."
            ) from error
