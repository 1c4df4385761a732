"""The right answer for one input, and how far rounding alone may move it."""
