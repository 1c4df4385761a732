"""Uses the explorer without a browser, through the messages that one would send."""

import html
import re

from ulpscope._experiments.grid.table import name_of


def shown(panel):
    """The text of the page, once every cell has a verdict."""
    panel._first_look()
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", panel._page)).split())


def send(panel, name, value=None):
    panel._handle_custom_msg({"name": name, "value": value, "cell": name_of(panel._state.selected.cell)}, [])


def use(panel, name, value=None):
    send(panel, name, value)
    return shown(panel)


def exported(panel):
    """What Copy would take at this moment."""
    return html.unescape(re.search(r"<textarea[^>]*>(.*?)</textarea>", panel._page, re.S)[1])


def controls(panel):
    return {name: control for row in panel._state.form for name, control in row.items()}
