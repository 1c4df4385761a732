from .base import ADAPTERS as IMPORTS  # noqa: F401
