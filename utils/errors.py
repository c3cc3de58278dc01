"""The error for a user's mistake, and the phrases that its messages share."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class MatineeError(Exception):
    """A mistake that the user can mend. The message says what is wrong and what to do."""


def unknown(kind: str, name: object, known: Iterable[str]) -> MatineeError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    return MatineeError(f"Unknown {kind} {name!r}. {hint}")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MatineeError(
            f"This needs {error.name}, which is not installed. "
            f'In a checkout of matinee, run: pip install ".[{extra}]"'
        ) from error
