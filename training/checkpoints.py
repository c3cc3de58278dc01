"""Checkpoints through Orbax: named arrays and JSON, so that opening one runs no code."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..utils.errors import MatineeError
from ..utils.specs import Tree
from ..utils.trees import named_leaves

FORMAT = 1


class Checkpoints:
    """The writer of one folder. A save is complete, in the background, before an older one goes."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self._keep = folder, keep
        self._opened = False

    def save(self, step: int, meta: Mapping[str, Any], **parts: Tree) -> None:
        """Start writing `parts`, replacing any checkpoint from this step on."""
        import orbax.checkpoint as ocp

        items: dict[str, Any] = {"meta": ocp.args.JsonSave({"format": FORMAT, **meta})}
        for name, part in parts.items():
            # Orbax refuses arrays without elements, and there is nothing in them to keep.
            arrays = {path: x for path, x in named_leaves(part).items() if x.size}
            items[name] = ocp.args.PyTreeSave(arrays)
        self.wait()
        with self._reporting():
            for stale in [later for later in self._manager.all_steps() if later >= step]:
                self._manager.delete(stale)
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def check(self) -> None:
        """Raise if a background save has failed."""
        if self._opened:
            with self._reporting():
                self._manager.check_for_errors()

    def wait(self) -> None:
        if self._opened:
            with self._reporting():
                self._manager.wait_until_finished()

    def close(self) -> None:
        if self._opened:
            with self._reporting():
                self._manager.close()

    @functools.cached_property
    def _manager(self) -> Any:
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(max_to_keep=self._keep, cleanup_tmp_directories=True)
        manager = ocp.CheckpointManager(self.folder.resolve(), options=options)
        self._opened = True
        return manager

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RuntimeError) as error:  # TensorStore raises ValueError
            reason = str(error).partition(" [")[0]
            raise MatineeError(
                f"A checkpoint could not be written to {self.folder}: {reason}. "
                "The checkpoints before it are intact."
            ) from error


def saved_steps(folder: Path) -> list[int]:
    """The complete checkpoints, oldest first. Orbax names one by its step only once it is."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def read_meta(checkpoint: Path) -> dict[str, Any]:
    with _reading(checkpoint):
        meta = json.loads((checkpoint / "meta" / "metadata").read_bytes())
    if meta["format"] > FORMAT:
        raise MatineeError(
            f"{checkpoint} has format {meta['format']}, and this version of matinee reads up to "
            f"{FORMAT}. Upgrade matinee."
        )
    return meta


def read_part(checkpoint: Path, name: str, like: Tree) -> Tree:
    """One part as NumPy arrays in the structure of `like`, whatever devices wrote it."""
    import orbax.checkpoint as ocp
    from etils import epath

    handler, path = ocp.PyTreeCheckpointHandler(), epath.Path((checkpoint / name).resolve())
    with _reading(checkpoint):
        as_numpy = dict.fromkeys(handler.metadata(path).keys(), ocp.RestoreArgs(np.ndarray))
        saved = handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
    wanted = named_leaves(like)
    found = {key: x.shape for key, x in saved.items()}
    needed = {key: x.shape for key, x in wanted.items() if x.size}
    if misfits := [key for key in needed | found if needed.get(key) != found.get(key)]:
        lines = [
            f"  {key}: saved {found.get(key, 'nothing')}, needed {needed.get(key, 'nothing')}"
            for key in misfits[:10]
        ]
        raise MatineeError("\n".join([f"{checkpoint} does not fit this agent:", *lines]))
    arrays = (
        np.asarray(saved[key], x.dtype) if x.size else np.zeros(x.shape, x.dtype)
        for key, x in wanted.items()
    )
    return jax.tree.structure(like).unflatten(arrays)


@contextlib.contextmanager
def _reading(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax raises a bare Exception for an array that it cannot read
        raise MatineeError(
            f"The checkpoint {checkpoint} is damaged: {str(error).partition(' [')[0]}. "
            "Move it away to use the one before it."
        ) from error
