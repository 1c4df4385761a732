"""Looks for an input on which two sides disagree, and shrinks it."""
