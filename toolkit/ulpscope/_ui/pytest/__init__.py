"""The pytest plugin: taps on the checkers, their margins, a report, a patch, and the hooks that join them."""
