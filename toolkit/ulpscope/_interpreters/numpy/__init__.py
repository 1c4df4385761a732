"""The interpreter for NumPy functions."""
