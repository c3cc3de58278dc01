"""Packages that import their names on first use, which keeps start-up fast."""

import contextlib
import functools
import random
import sys
from collections.abc import Iterator
from typing import Any

import lazy_loader


def attach(package: str, file: str) -> tuple[Any, Any, list[str]]:
    """`__getattr__`, `__dir__` and `__all__` for the names that the package's stub lists."""
    load, names, public = lazy_loader.attach_stub(package, file)
    return functools.cache(keeping_random_state()(load)), names, public


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """On import, JAX draws from NumPy's global generator, and rich (under Flax) from Python's."""
    # A generator that is not yet imported cannot have been seeded.
    numpy = sys.modules.get("numpy.random")
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy:
            stack.callback(numpy.set_state, numpy.get_state(legacy=False))
        yield
