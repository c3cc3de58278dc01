"""Ctrl-C and SIGTERM as a request to stop, so that a run can save first."""

import contextlib
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Abandoned(BaseException):
    """Not an `Exception`, which an environment might catch."""


class Interrupts:
    """While entered, the first signal is only noted, and a second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[signal.Signals, Any] = {}
        self._abandons = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # only it may set handlers
            self._previous = {number: signal.signal(number, self._note) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def __call__(self) -> bool:
        return bool(self.received)

    def unless_stopped(self, function: Callable[[], Any]) -> Any:
        """The result of `function`, or None if a signal comes first. It may be left half way."""
        with contextlib.suppress(_Abandoned):
            try:
                self._abandons = True
                return None if self.received else function()
            finally:
                self._abandons = False
        return None

    def raise_if_received(self) -> None:
        """End the program as the signal would have."""
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received:
            raise SystemExit(128 + self.received)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        if self._abandons:
            self._abandons = False
            raise _Abandoned
