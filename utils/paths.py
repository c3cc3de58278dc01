"""Paths as people type them."""

import os
import re
from pathlib import Path

from .errors import MatineeError

type Place = str | os.PathLike[str]

# `Path` has made one slash of the two. A single letter would be a Windows drive.
_URL = re.compile(r"([A-Za-z][\w+.-]+):/")


def local_path(place: Place) -> Path:
    """`place` with a leading ~ expanded. A URL is refused, since it would name a local folder."""
    if not isinstance(place, str | os.PathLike) or "\0" in str(place):
        raise MatineeError(f"{place!r:.200} is not a path.")
    path = Path(os.path.expanduser(place))
    if url := _URL.match(f"{path.as_posix()}/"):
        raise MatineeError(
            f"{url[1]}://{path.as_posix()[url.end() :]} is a URL, and matinee reads and writes "
            "local paths only. Mount the storage, or copy the folder to or from it."
        )
    return path
