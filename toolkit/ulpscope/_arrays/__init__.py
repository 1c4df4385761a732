"""Number formats, and conversion between NumPy arrays and each framework's tensors."""
