"""The run folder: who may write to it, and the files that describe the run."""

import contextlib
import functools
import importlib.metadata
import json
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from ..utils.errors import MatineeError
from ..utils.yaml_files import read_yaml

CONFIG, METRICS, VERSIONS, FAILURE = "config.yaml", "metrics.jsonl", "versions.json", "error.txt"
CHECKPOINTS, BEST, EVENTS = "checkpoints", "best", "events.out.tfevents.*"
# Orbax's name for a checkpoint that is not complete, and ours for one that is being removed.
_DRAFT = ".orbax-checkpoint-tmp"
_LIBRARIES = (
    "matinee jax jaxlib flax optax chex numpy orbax-checkpoint gymnasium gymnax brax playground "
    "mujoco dm_control envpool ale-py"
)


def new_folder(*words: str) -> Path:
    """A path under runs/ that is not taken, and that Windows allows."""
    name = re.sub(r"[^\w.]+", "-", "-".join((*words, time.strftime("%Y%m%d-%H%M%S")))).strip("-.")
    folder, count = Path("runs", name[-100:]), 1
    while folder.exists():
        folder = Path("runs", f"{name[-100:]}-{(count := count + 1)}")
    return folder


def seed_folder(folder: Path, seed: int) -> Path:
    return folder / f"seed-{seed}"


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        problem = f"has no {CONFIG}" if folder.is_dir() else "is not a folder"
        inside = [str(path.parent) for path in sorted(folder.glob(f"*/{CONFIG}"))[:3]]
        hint = f" Did you mean {' or '.join(inside)}?" if inside else ""
        raise MatineeError(f"There is no run at {folder}: it {problem}.{hint}")
    if not {"agent", "env"} <= (config := read_yaml(folder / CONFIG)).keys():
        raise MatineeError(f"The run at {folder} is damaged: its {CONFIG} lacks agent or env.")
    return config


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer. The system lifts the lock when a process dies, however it does."""
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise MatineeError(f"Another process is writing to the run at {folder}.") from None
    try:
        yield
    finally:
        lock.release()


def seed_folders(folder: Path) -> list[Path]:
    """The seeds' runs within `folder`. A link leads to a run that is not this folder's."""
    named = [path for path in folder.glob("seed-*") if path.name[5:].isdecimal()]
    return [path for path in named if _starts(path) and not path.is_symlink()]


def refuse_taken(folder: Path, force: bool) -> bool:
    """Whether `folder` holds a run, which takes `force`. Others' files are never overwritten."""
    if not (found := _run_files(folder) + seed_folders(folder)):
        return False
    if not _starts(folder):
        raise MatineeError(
            f"{folder} holds {found[0].name}, which a run would overwrite. Choose another folder."
        )
    if found == [folder / VERSIONS]:  # a start that was killed before it got any further
        return True
    if not force:
        raise MatineeError(
            f"{folder} already holds a run. Continue it with `matinee resume`, replace it with "
            "--force (force=True in Python), or choose another folder."
        )
    return True


def refuse_linked_run(folder: Path) -> None:
    if folder.is_symlink() and _starts(folder):
        raise MatineeError(
            f"{folder} is a link to the run at {folder.resolve()}, which is never replaced from "
            "here. Remove the link, or choose another folder."
        )


def refuse_run_file(path: Path) -> None:
    """Keep an output, such as an exported policy, from replacing a part of some run."""
    place = path.parent.resolve() / path.name
    for folder in filter(_starts, place.parents):
        if any(map(place.is_relative_to, _run_files(folder))):
            raise MatineeError(f"{path} belongs to the run at {folder}. Choose another name.")


def clear(folder: Path) -> None:
    """Remove a run's own files, and nothing else. Cut short, it leaves nothing to be resumed."""
    with writing(folder):
        (folder / CONFIG).unlink(missing_ok=True)
        for seed in seed_folders(folder):
            clear(seed)
        for kept in (folder / CHECKPOINTS, folder / BEST):
            if kept.is_symlink():
                kept.unlink()
            else:
                remove(kept, saved_steps(kept))
        for path in _run_files(folder):
            path.unlink()


def saved_steps(folder: Path) -> list[int]:
    """The complete checkpoints, oldest first. Orbax names one by its number only once it is."""
    names = [path.name for path in folder.glob("*") if path.is_dir()]
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))


def remove(folder: Path, numbers: list[int]) -> None:
    """Remove all drafts and these checkpoints, none of which is ever seen half gone."""
    for number in numbers:
        (folder / str(number)).rename(folder / f"{number}{_DRAFT}-old")
    for draft in folder.glob(f"*{_DRAFT}*"):
        if draft.is_symlink():
            draft.unlink()
        else:
            shutil.rmtree(draft)


def record_versions(folder: Path, step: int, devices: Sequence[Any]) -> None:
    """Add what this start of the run, from `step`, runs on."""
    start = {"step": step, "devices": [device.device_kind for device in devices], **_versions()}
    write_text(folder / VERSIONS, json.dumps([*_starts(folder), start], indent=1))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft, writing(path):
        draft.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which then replaces `path` in one step, if all has gone well."""
    draft = path.with_name(f".draft-{uuid.uuid4().hex[:8]}-{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
        with writing(path):
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MatineeError(f"Cannot write {path}: {error.strerror or error}.") from error


@functools.cache
def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version(), "matinee": None}
    for name in _LIBRARIES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _starts(folder: Path) -> list[dict[str, Any]]:
    """What `record_versions` wrote here. It tells a run from files that only share its names."""
    try:
        starts = json.loads((folder / VERSIONS).read_bytes())
        return starts if "matinee" in starts[0] else []
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _run_files(folder: Path) -> list[Path]:
    kept = [folder / CHECKPOINTS, folder / BEST]
    saved = [path / str(number) for path in kept for number in saved_steps(path)]
    names = CONFIG, METRICS, EVENTS, FAILURE, VERSIONS
    return saved + [path for name in names for path in folder.glob(name)]
