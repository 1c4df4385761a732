"""A verdict and a tolerance for each shape and dtype: what the explorer shows, without any widget."""
