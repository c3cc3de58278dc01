"""The run folder: who may write to it, and the files that describe the run."""

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from ..utils.errors import MatineeError
from .config import read_yaml

CONFIG, METRICS, VERSIONS, FAILURE = "config.yaml", "metrics.jsonl", "versions.json", "error.txt"
CHECKPOINTS, BEST, EVENTS = "checkpoints", "best", "events.out.tfevents.*"
_SEEDS = "seed-[0-9]*"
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
        raise MatineeError(f"There is no run at {folder}: it {problem}.")
    return read_yaml(folder / CONFIG)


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


def refuse_taken(folder: Path, force: bool) -> None:
    """Refuse a folder that holds a run, or files of the same names, unless told to replace it."""
    if not (found := _run_files(folder)):
        return
    if not (folder / VERSIONS).exists():
        raise MatineeError(
            f"{folder} holds {found[0].name}, which a run would overwrite. Choose another folder."
        )
    if not force:
        raise MatineeError(
            f"{folder} already holds a run. Continue it with `matinee resume`, replace it with "
            "--force (force=True in Python), or choose another folder."
        )


def clear(folder: Path) -> None:
    """Remove a run's own files, and nothing else."""
    with writing(folder):
        for path in _run_files(folder):
            if path.match(_SEEDS):
                with locked(path):
                    clear(path)
            elif path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def record_versions(folder: Path, step: int, devices: Sequence[Any]) -> None:
    """Add what this start of the run, from `step`, runs on."""
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    path = folder / VERSIONS
    starts = json.loads(path.read_bytes()) if path.exists() else []
    starts.append({"step": step, "devices": [d.device_kind for d in devices], **versions})
    write_text(path, json.dumps(starts, indent=1))


def write_text(path: Path, text: str) -> None:
    """Replace a file in one step, so that it is never seen half written."""
    draft = path.with_name(f".{path.name}.draft")
    with writing(path):
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MatineeError(f"Cannot write {path}: {error.strerror or error}.") from error


def _run_files(folder: Path) -> list[Path]:
    patterns = CONFIG, METRICS, CHECKPOINTS, BEST, EVENTS, FAILURE, VERSIONS
    seeds = [path for path in folder.glob(_SEEDS) if path.is_dir() and _run_files(path)]
    return seeds + [path for pattern in patterns for path in folder.glob(pattern)]
