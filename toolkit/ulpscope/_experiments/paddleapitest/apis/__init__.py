"""What Paddle's calls mean in the catalogue's terms. Importing a family adds it to the table."""

from . import elementwise, layers, matrices, reductions
from .table import APIS, translate

__all__ = ["APIS", "elementwise", "layers", "matrices", "reductions", "translate"]
