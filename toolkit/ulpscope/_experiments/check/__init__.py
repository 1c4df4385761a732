"""Tries a kernel on the shapes, layouts and values that break kernels, and reports each distinct fault."""
