"""NumPy and SciPy."""

from .base import Framework


class NumPy(Framework):
    name, rank = "numpy", 0
    imports = distributions = ("numpy",)
    has_views = True


class SciPy(Framework):
    name, rank = "scipy", 10
    imports = ("scipy.linalg", "scipy.special")
    distributions = ("scipy",)
    has_views = True
