"""What identifies one operation across runs of a function."""

# in a run that does a little more or less.
Key = tuple[str, str, str, int]
