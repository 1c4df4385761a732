"""All of the package's HTML: the macros in this folder's templates, filled in with autoescape."""

import functools
from typing import Any


@functools.cache
def _macros(file: str) -> Any:
    # Imported on first use, so that text output and the pytest plugin do not pay for it.
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ulpscope", "_common"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(f"{file}.html").module


def render(macro: str, *args: Any, **kwargs: Any) -> str:
    """`macro` is one of templates.html, or like "explorer.panel" one of another file."""
    file, _, name = macro.rpartition(".")
    return str(getattr(_macros(file or "templates"), name)(*args, **kwargs))
