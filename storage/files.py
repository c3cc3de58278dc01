"""The one place that removes, replaces or moves a file.

Nothing here follows a link: it is the link itself that goes. Nothing is replaced before its
replacement has been read back.
"""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from ..utils.errors import MatineeError

# The writer's process id, a count, and the end of the name that the draft is for.
_DRAFT = re.compile(r"\.draft-([0-9a-f]{6,})[0-9a-f]{2}-(.*)", re.DOTALL)
_LONGEST_END = 50  # characters, so that the draft's name is no longer than a file system allows
_drafts = itertools.count()


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path, lambda draft: draft.read_bytes() == content) as draft, writing(path):
        draft.write_bytes(content)


@contextlib.contextmanager
def replacing(path: Path, reads_back: Callable[[Path], bool]) -> Iterator[Path]:
    """Yields a draft to write. If it then `reads_back`, it replaces `path` in one step."""
    end = path.name[-_LONGEST_END:]
    draft = path.with_name(f".draft-{os.getpid():06x}{next(_drafts) % 256:02x}-{end}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_dead_drafts(path.parent, end)
    try:
        yield draft
        with writing(path):
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            if not reads_back(draft):
                raise OSError("what was written does not read back")
            draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def remove_dead_drafts(folder: Path, end: str | None = None) -> None:
    """Those that killed processes left: for any file, or for one whose name has this `end`."""
    for path in entries(folder):
        draft = _DRAFT.fullmatch(path.name)
        if draft and end in (None, draft[2]) and not psutil.pid_exists(int(draft[1], 16)):
            with contextlib.suppress(OSError):  # it may be another user's
                path.unlink()


def remove(path: Path) -> None:
    """A file or a link, if there is one."""
    if path.is_symlink() or path.is_file():
        with writing(path):
            path.unlink(missing_ok=True)


def remove_tree(path: Path) -> None:
    """As `remove`, or a folder with all that it holds."""
    remove(path)
    if path.is_dir():
        with writing(path):
            shutil.rmtree(path)


def move(path: Path, target: Path) -> Path:
    """Give `path` a name that is free."""
    with writing(target):
        if os.path.lexists(target):
            raise FileExistsError("it is there already")
        target.parent.mkdir(parents=True, exist_ok=True)
        return path.rename(target)


def set_aside(path: Path, mark: str) -> Path:
    """Keep `path` with `mark` and a number added to its name, and return the new path."""
    targets = (path.with_name(f"{path.name}{mark}-{n}") for n in itertools.count(1))
    return move(path, next(target for target in targets if not os.path.lexists(target)))


def exists(path: Path) -> bool:
    """Unlike `Path.exists`, it does not take what may not be read for missing."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    except OSError as error:
        raise MatineeError(f"Cannot read {path}: {error.strerror}.") from error
    return True


def entries(folder: Path) -> list[Path]:
    """What `folder` holds, in order; nothing if it is no folder or cannot be read."""
    return sorted(folder.glob("*"))


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MatineeError(f"Cannot write {path}: {error.strerror or error}.") from error
