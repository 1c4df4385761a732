"""All of the package's HTML: the macros in templates.html, filled in with autoescape."""

import functools
from typing import Any


@functools.cache
def _macros() -> Any:
    # Imported on first use, so that text output and the pytest plugin do not pay for it.
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ulpscope", "_common"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("templates.html").module


def render(macro: str, *args: Any, **kwargs: Any) -> str:
    return str(getattr(_macros(), macro)(*args, **kwargs))
