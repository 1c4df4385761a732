"""The panel that `explore` returns.

Data goes one way. The browser sends what the user did as a message, which gives a new State, and so does each
result of the background job. A State is rendered to HTML. The browser sets no value that is read here.
"""

from .widget import Explorer

__all__ = ["Explorer"]
