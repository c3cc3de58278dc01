"""The error for a user's mistake, and the phrases that its messages share."""

import importlib
import reprlib
import textwrap
from collections.abc import Iterable
from types import ModuleType

from .names import meant, our_name

_LONGEST_VALUE, _LONGEST_LIST = 120, 1200  # in characters
# These libraries ask for packages that they can do without, and that do not install.
_INSTALLED_ALONE = ("craftax", "dm-control", "jaxmarl")


class MatineeError(Exception):
    """A mistake that the user can mend. The message says what is wrong and what to do.

    Example:
        try:
            matinee.load("runs/missing")
        except MatineeError as error:
            print(error)
    """


def unknown(kind: str, name: object, known: Iterable[str]) -> MatineeError:
    """The error for a name that is not among `known`, with the one that was meant suggested."""
    choices = sorted(known)
    if nearest := meant(str(name), choices):
        hint = f"Did you mean {nearest!r}?"
    elif kind in ("setting", "flag") and (ours := our_name(str(name))):
        hint = f"In matinee that is {ours}, which cannot be given here."
    else:
        hint = f"Choose from: {textwrap.shorten(', '.join(choices), _LONGEST_LIST)}."
    return MatineeError(f"Unknown {kind} {brief(name)}. {hint}")


def brief(value: object) -> str:
    """The value as Python writes it, cut short enough for a message."""
    if isinstance(value, int) and abs(value) > 10**_LONGEST_VALUE:
        return f"a number of {value.bit_length():,} bits"
    writer = reprlib.Repr()
    writer.maxlevel, writer.maxstring, writer.maxother = 3, _LONGEST_VALUE, _LONGEST_VALUE
    text = writer.repr(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def require(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        then = f" && pip install --no-deps {extra}" if extra in _INSTALLED_ALONE else ""
        raise MatineeError(
            f"This needs {error.name}, which is not installed. "
            f'In a checkout of matinee, run: pip install ".[{extra}]"{then}'
        ) from error
