"""The interpreter for torch functions."""
