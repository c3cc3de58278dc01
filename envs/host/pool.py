"""Subprocesses that each hold some environments, and answer requests about them.

Each worker is a fresh interpreter, so nothing is forked and the user's script is not run again.
A request goes down its standard input, and one reply comes back up its standard output.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle

from ...utils.errors import MatineeError
from .processes import descendants, kill

# This runs before anything can print into the replies. Signals are left to the parent, which
# saves the run first. SIGTERM gets a handler, since a simulator's children would inherit SIG_IGN.
_BOOTSTRAP = f"""
import os, pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, lambda *_: None)
requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:], parent = pickle.load(requests)
from {__package__}.worker import serve
serve(requests, replies, parent, pickle.load(requests))
"""
_SECONDS_TO_CLOSE = 3


class WorkerPool:
    """One process for each of the `spans` of environments.

    Each makes a `handler(cleanup)`, whose methods answer the requests of their names.
    """

    def __init__(self, handler: type, spans: Sequence[slice | range]) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self._spans, self.close = spans, weakref.finalize(self, _stop, self.processes)
        for _ in spans:
            command = [sys.executable, "-P", "-c", _BOOTSTRAP]
            # A session of its own keeps a hang-up from it, and marks all that it starts.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
            self.processes.append(process)
            _send(process, (sys.path, os.getpid()))
            _send(process, handler)

    def ask(self, command: str, requests: Mapping[int, Any]) -> dict[int, Any]:
        self.send(command, requests)
        return self.receive(requests)

    def send(self, command: str, requests: Mapping[int, Any]) -> None:
        """The same workers must then `receive`."""
        with self._exchange():
            for worker, request in requests.items():
                _send(self.processes[worker], (command, request))

    def receive(self, workers: Iterable[int]) -> dict[int, Any]:
        with self._exchange():
            return {worker: self._receive(worker) for worker in workers}

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        if not self.close.alive:
            raise MatineeError("The workers of these lanes have stopped. Make new lanes.")
        try:
            yield
        except BaseException:  # after an interruption too, since replies would be left unread
            self.close()
            raise

    def _receive(self, worker: int) -> Any:
        process = self.processes[worker]
        assert process.stdout
        try:
            succeeded, reply = pickle.load(process.stdout)
        except EOFError, pickle.UnpicklingError:
            self.close()
            succeeded, reply = False, f"it died with exit code {process.returncode}."
        if succeeded:
            return reply
        span = self._spans[worker]
        raise MatineeError(
            f"Worker {worker} (environments {span.start} to {span.stop - 1}) failed: {reply}"
        )


def pickled(recipe: Any) -> bytes:
    """What a worker needs to make its environments."""
    try:
        return cloudpickle.dumps(recipe)
    except NameError as error:  # cloudpickle resolves annotations
        raise MatineeError(
            f"The function that makes the environment cannot be sent to workers: {error}. If only "
            "a type checker imports that name, use `from __future__ import annotations`."
        ) from error
    except (pickle.PicklingError, TypeError) as error:
        raise MatineeError(
            f"The function that makes the environment cannot be sent to workers: {error}. "
            "Let it create such objects itself, or leave workers out."
        ) from error


def _send(process: subprocess.Popen[bytes], message: Any) -> None:
    assert process.stdin
    with contextlib.suppress(OSError):  # reading from a dead worker will report it
        process.stdin.write(pickle.dumps(message))
        process.stdin.flush()


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """Closing its pipes tells a worker to close its environments and leave. The rest is killed."""
    offspring = [child for p in processes if p.poll() is None for child in descendants(p.pid)]
    try:
        for process in processes:
            for pipe in filter(None, (process.stdin, process.stdout)):
                with contextlib.suppress(OSError):
                    pipe.close()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
    finally:  # also after a second interruption
        kill(offspring)
        for process in processes:
            if hasattr(os, "killpg"):  # which finds the orphans of a worker that has died
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()
