"""Judging a side that may quantise its operands, by the recipe that reproduces its result."""
