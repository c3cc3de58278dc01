"""What it takes to use Orbax on any path, and without changing the process that it runs in."""

import contextlib
import functools
import gc
import importlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_users, _guard = 0, threading.Lock()
_undo = contextlib.ExitStack()


def import_early() -> None:
    """Import Orbax, which takes most of a short run's saving time, while XLA is busy."""
    threading.Thread(target=importlib.import_module, args=["orbax.checkpoint"]).start()


def literal(path: Path) -> Any:
    """The path for Orbax, whose own class would read a `[`, `*` or `?` in it as a pattern."""
    return _literal_path_class()(path.resolve())


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Any thread may be inside, and the last to leave puts things back."""
    global _users
    with _guard:
        if not _users:
            _contain()
        _users += 1
    try:
        yield
    except Exception:
        gc.collect()  # what a failure leaves behind complains as it goes
        raise
    finally:
        with _guard:
            _users -= 1
            if not _users:
                _undo.close()


def _contain() -> None:
    # Orbax logs through absl, which calls `basicConfig` whenever the root logger has no handler.
    if not logging.root.handlers:
        stand_in = logging.lastResort or logging.NullHandler()
        logging.root.addHandler(stand_in)
        _undo.callback(logging.root.removeHandler, stand_in)

    # A failure is raised once. Orbax and TensorStore would add a traceback for each array.
    def is_news(record: logging.LogRecord) -> bool:
        return not (record.exc_info and "orbax" in Path(record.pathname).parts)

    def report_others(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    def restore_hook() -> None:
        if sys.unraisablehook is report_others:
            sys.unraisablehook = report

    absl = importlib.import_module("absl.logging").get_absl_logger()
    absl.addFilter(is_news)
    _undo.callback(absl.removeFilter, is_news)
    report, sys.unraisablehook = sys.unraisablehook, report_others
    _undo.callback(restore_hook)


@functools.cache
def _literal_path_class() -> type:
    from etils import epath

    def glob(self: Any, pattern: str) -> Iterator[Any]:
        return map(type(self), Path(os.fspath(self)).glob(pattern))

    return type("LiteralPath", (type(epath.Path(".")),), {"glob": glob})
