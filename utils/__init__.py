"""Specs, trees, running statistics and errors."""

from .lazy import attach

# The names are listed in __init__.pyi and imported on first use, which keeps start-up fast.
__getattr__, __dir__, __all__ = attach(__name__, __file__)
