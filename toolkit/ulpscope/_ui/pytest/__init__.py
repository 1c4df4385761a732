"""The pytest plugin: taps on the checkers, their margins, a report, and the hooks that join them."""
