"""A folder of numbered checkpoints: which are whole, which are ours, and which may go."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..utils.errors import MatineeError
from . import files

CHECKSUMS, META = "checksums.json", "meta"
_PARTS = META, "model", "rest"
_RECEIPTS = "_CHECKPOINT_METADATA", "commit_success.txt"  # Orbax's, which nothing reads
# Being written, or on its way out.
_UNFINISHED = re.compile(r"([0-9]+)\.(draft|(draft\.)?orbax-checkpoint-tmp)(-old)?(-[0-9]+)?")


class Damaged(MatineeError):
    """A checkpoint that cannot be read as it was written."""

    def __init__(self, checkpoint: Path, reason: str) -> None:
        super().__init__(checkpoint, reason)
        self.checkpoint, self.reason = checkpoint, reason

    def __str__(self) -> str:
        return f"The checkpoint {self.checkpoint} is damaged: {self.reason}."


@contextmanager
def reading(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except MatineeError, MemoryError:
        raise
    except PermissionError as error:
        raise MatineeError(f"Cannot read {error.filename}: {error.strerror}.") from error
    except Exception as error:  # Orbax raises a bare Exception for an array that it cannot read
        raise Damaged(checkpoint, without_details(error)) from error


def without_details(error: Exception) -> str:
    """TensorStore adds those in brackets."""
    return re.split(r" \[\w+=", str(error))[0]


def numbered(folder: Path) -> dict[int, Path]:
    """Whatever has a checkpoint's name, lowest first."""
    named = [path for path in files.entries(folder) if re.fullmatch("0|[1-9][0-9]*", path.name)]
    return dict(sorted((int(path.name), path) for path in named))


def saved_steps(folder: Path) -> list[int]:
    """The numbers of the checkpoints, oldest first. One gets its number only once it is whole."""
    return [number for number, path in numbered(folder).items() if is_checkpoint(path)]


def is_checkpoint(path: Path) -> bool:
    return any(
        files.exists(path / name) for name in (CHECKSUMS, f"{META}/metadata", "model/_METADATA")
    )


def add_checksums(checkpoint: Path) -> None:
    sums = {name: _digest(checkpoint / name) for name in _contents(checkpoint)}
    files.write_text(checkpoint / CHECKSUMS, json.dumps(sums, indent=1))


def verify(checkpoint: Path, part: str) -> None:
    """Refuse a part whose files are not as they were written. Format 1 has no checksums."""
    with reading(checkpoint):
        for name, digest in _checksums(checkpoint).items():
            if (owner := name.partition("/")[0]) not in _PARTS and not (
                checkpoint / owner
            ).exists():
                raise Damaged(checkpoint, f"its {CHECKSUMS} names a file of no part")
            if owner == part and _digest(checkpoint / name) != digest:
                raise Damaged(checkpoint, f"{name} does not match its checksum")


def put(checkpoint: Path, target: Path) -> None:
    """Give a checkpoint its number. What has that number is kept until `remove_unfinished`."""
    if target in numbered(target.parent).values():
        _retire(target)
    files.move(checkpoint, target)


def discard(folder: Path, numbers: Iterable[int], in_the_way: bool = False) -> None:
    """Leave these checkpoints to `remove_unfinished`, so that none is ever seen half gone.

    One that holds files of someone else's stays, under another name if it is `in_the_way`.
    """
    for path in (folder / str(number) for number in numbers):
        if in_the_way or _is_all_ours(path):
            _retire(path)


def remove_unfinished(folder: Path, only: Collection[int] | None = None) -> None:
    for path in files.entries(folder):
        found = _UNFINISHED.fullmatch(path.name)
        if found and (only is None or int(found[1]) in only):
            files.remove_tree(path)


def _retire(path: Path) -> None:
    files.set_aside(path, ".draft-old" if _is_all_ours(path) else "-kept")


def _is_all_ours(path: Path) -> bool:
    if path.is_symlink():
        return False
    try:
        meta = json.loads((path / META / "metadata").read_bytes())
        found, listed = _contents(path), _checksums(path)
    except OSError, ValueError:
        return False
    if listed:
        return set(found) <= {*listed, CHECKSUMS}
    return "format" in meta and all(name.split("/")[0] in _PARTS for name in found)


def _contents(checkpoint: Path) -> list[str]:
    paths = [path for path in checkpoint.rglob("*") if path.is_symlink() or not path.is_dir()]
    names = (
        path.relative_to(checkpoint).as_posix() for path in paths if path.name not in _RECEIPTS
    )
    return sorted(names)


def _checksums(checkpoint: Path) -> dict[str, str]:
    path = checkpoint / CHECKSUMS
    return json.loads(path.read_bytes()) if files.exists(path) else {}


def _digest(path: Path) -> str:
    if not path.is_file():  # a device would never end
        raise FileNotFoundError(f"{path.name} is missing")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
