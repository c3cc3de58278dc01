"""Checkpoints through Orbax: named arrays and JSON, so that opening one runs no code."""

import contextlib
import functools
import importlib
import json
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import jax
import numpy as np

from ..utils.errors import MatineeError
from ..utils.specs import Tree
from ..utils.trees import is_key, named_leaves
from .folder import remove, saved_steps
from .machines import leads

FORMAT = 2


class Checkpoints:
    """The writer of one folder. A save is complete, in the background, before an older one goes."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self._keep = folder, keep
        self._writer: Any = None
        self._pending: Path | None = None

    def save(self, number: int, meta: Mapping[str, Any], **parts: Tree) -> None:
        """Start writing `parts`, in place of any checkpoint from this number on."""
        import orbax.checkpoint as ocp

        items: dict[str, Any] = {"meta": ocp.args.JsonSave({"format": FORMAT, **meta})}
        for name, part in parts.items():
            # Orbax refuses arrays without elements, and takes names for paths.
            named = named_leaves(part).items()
            arrays = {quote(path, safe=""): _without_keys(x) for path, x in named if x.size}
            items[name] = ocp.args.PyTreeSave(arrays)
        self.wait()
        if self._writer is None:
            _silence_repeats()
            options = ocp.AsyncOptions(create_directories_asynchronously=False)
            handler = ocp.CompositeCheckpointHandler()
            self._writer = ocp.AsyncCheckpointer(handler, async_options=options)
        with self._reporting():
            self._remove([later for later in saved_steps(self.folder) if later >= number])
            self._pending = self.folder.resolve() / str(number)
            self._writer.save(_literal(self._pending), args=ocp.args.Composite(**items))

    def check(self) -> None:
        """Raise if a background save has failed; if it is complete, remove the oldest."""
        if self._pending:
            with self._reporting():
                self._writer.check_for_errors()
            if self._pending.exists():
                self.wait()

    def wait(self) -> None:
        if self._pending:
            with self._reporting():
                self._writer.wait_until_finished()
                self._pending = None
                self._remove(saved_steps(self.folder)[: -self._keep])

    def close(self) -> None:
        self.wait()
        if self._writer:
            self._writer.close()

    def _remove(self, numbers: list[int]) -> None:
        if leads():
            remove(self.folder, numbers)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RuntimeError) as error:  # TensorStore raises ValueError
            self._pending = None
            with contextlib.suppress(OSError):
                self._remove([])  # gives a full disk its space back
            reason = getattr(error, "strerror", None) or _reason(error).rpartition(": ")[2]
            raise MatineeError(
                f"A checkpoint could not be written to {self.folder}: {reason}. "
                "The checkpoints before it are intact."
            ) from error


def import_early() -> None:
    """Import Orbax, which takes most of a short run's saving time, while XLA is busy."""
    threading.Thread(target=importlib.import_module, args=["orbax.checkpoint"]).start()


def read_meta(checkpoint: Path) -> dict[str, Any]:
    with _reading(checkpoint):
        meta = json.loads((checkpoint / "meta" / "metadata").read_bytes())
        is_newer = meta["format"] > FORMAT
    if is_newer:
        raise MatineeError(
            f"{checkpoint} has format {meta['format']}, and this version of matinee reads up to "
            f"{FORMAT}. Upgrade matinee."
        )
    return meta


def read_part(
    checkpoint: Path, name: str, like: Tree, supplied: Mapping[str, Any] | None = None
) -> Tree:
    """One part as NumPy arrays in the structure of `like`, whatever devices wrote it.

    `supplied` holds, by path, the arrays that the checkpoint is known to lack.
    """
    import orbax.checkpoint as ocp

    handler, path = ocp.PyTreeCheckpointHandler(), _literal((checkpoint / name).resolve())
    with _reading(checkpoint):
        as_numpy = dict.fromkeys(handler.metadata(path).keys(), ocp.RestoreArgs(np.ndarray))
        saved = handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
    saved, wanted = {unquote(key): x for key, x in saved.items()}, named_leaves(like)
    saved |= supplied or {}
    for key in [key for key in saved.keys() & wanted if is_key(wanted[key])]:
        saved[key] = jax.random.wrap_key_data(saved[key])
    found = {key: x.shape for key, x in saved.items()}
    needed = {key: x.shape for key, x in wanted.items() if x.size}
    if misfits := [key for key in needed | found if needed.get(key) != found.get(key)]:
        lines = [
            f"  {key}: saved {found.get(key, 'nothing')}, needed {needed.get(key, 'nothing')}"
            for key in misfits[:10]
        ]
        raise MatineeError("\n".join([f"{checkpoint} does not fit this agent:", *lines]))
    empty = {key: np.zeros(x.shape, x.dtype) for key, x in wanted.items() if not x.size}
    arrays = saved | empty
    return jax.tree.unflatten(
        jax.tree.structure(like),
        [arrays[k] if is_key(x) else np.asarray(arrays[k], x.dtype) for k, x in wanted.items()],
    )


@contextlib.contextmanager
def _reading(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax raises a bare Exception for an array that it cannot read
        raise MatineeError(
            f"The checkpoint {checkpoint} is damaged: {_reason(error)}. "
            "Move it away to use the one before it."
        ) from error


def _literal(path: Path) -> Any:
    """The path for Orbax, whose own class would read a `[`, `*` or `?` in it as a pattern."""
    return _literal_path_class()(path)


@functools.cache
def _literal_path_class() -> type:
    from etils import epath

    def glob(self: Any, pattern: str) -> Iterator[Any]:
        return map(type(self), Path(os.fspath(self)).glob(pattern))

    return type("LiteralPath", (type(epath.Path(".")),), {"glob": glob})


def _without_keys(x: Any) -> Any:
    """An optimiser or an agent of the user's may keep a random key in its state."""
    return jax.random.key_data(x) if is_key(x) else x


def _reason(error: Exception) -> str:
    """Without the details that TensorStore adds in brackets."""
    return re.split(r" \[\w+=", str(error))[0]


@functools.cache
def _silence_repeats() -> None:
    """A failed save is raised once. Orbax and TensorStore would add a traceback for each array."""
    logging.getLogger("absl").addFilter(
        lambda record: not (record.exc_info and "orbax" in Path(record.pathname).parts)
    )
    report = sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = report_others
