"""Signals as a request to stop, so that a run can save first."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

from ..utils.errors import MatineeError

_STOPS = signal.SIGINT, signal.SIGTERM
# These end a process too, unless it has a use of its own for them, as under nohup.
_ENDINGS = [signal.Signals[name] for name in ("SIGHUP", "SIGXCPU") if hasattr(signal, name)]
# An environment gets this long to finish its step, since one that is left half way may not close.
SECONDS_OF_PATIENCE = 2.0


class _Abandoned(BaseException):
    """Not an `Exception`, which an environment might catch."""


class Interrupts:
    """While entered, the first signal is only noted, and a second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.received = 0
        self.insisted = False  # the second Ctrl-C has come
        self._previous: dict[int, Any] = {}
        self._is_patient: bool | None = None  # within `unless_stopped`
        self._reminder: threading.Timer | None = None
        self._is_reminded = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # only it may set handlers
            free = [number for number in _ENDINGS if signal.getsignal(number) == signal.SIG_DFL]
            self._previous = {n: signal.signal(n, self._note) for n in (*_STOPS, *free)}
        return self

    def __exit__(self, *_: object) -> None:
        if self._reminder:
            self._reminder.cancel()
            self._reminder.join()
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._note:  # or the user has set another meanwhile
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def __call__(self) -> bool:
        return bool(self.received)

    @property
    def cause(self) -> str:
        return "Ctrl-C" if self.received == signal.SIGINT else signal.Signals(self.received).name

    def unless_stopped(self, function: Callable[[], Any], is_patient: bool = False) -> Any:
        """The result of `function`, or None if a signal comes first. It may be left half way."""
        with contextlib.suppress(_Abandoned):
            try:
                self._is_patient = is_patient
                return None if self.received else function()
            finally:
                self._is_patient = None
        return None

    def lose_patience_in(self, seconds: float) -> None:
        """After which a patient `unless_stopped` leaves its function too."""
        if self._previous and not self._reminder and hasattr(signal, "pthread_kill"):
            self._reminder = threading.Timer(seconds, self._remind)
            self._reminder.start()

    def raise_if_received(self) -> None:
        """Call the handler that the user had set, and end the program as the signal would have."""
        if callable(handler := self._previous.get(self.received)):
            handler(self.received, None)
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received:
            raise SystemExit(128 + self.received)

    def _note(self, number: int, _: FrameType | None) -> None:
        is_reminder, self._is_reminded = self._is_reminded, False
        if self.received == number == signal.SIGINT and not is_reminder:
            self.insisted = True
            raise KeyboardInterrupt
        self.received = number
        if self._is_patient is False or (self._is_patient and is_reminder):
            self._is_patient = None
            raise _Abandoned
        if self._is_patient:
            self.lose_patience_in(SECONDS_OF_PATIENCE)

    def _remind(self) -> None:
        # Only a signal to that very thread ends its wait for a pipe or a socket.
        self._is_reminded = True
        signal.pthread_kill(threading.main_thread().ident or 0, self.received or signal.SIGTERM)


def within_seconds(seconds: float, function: Callable[[], Any]) -> None:
    """Call `function`, and leave it if it takes longer."""
    with Interrupts() as interrupts:
        interrupts.lose_patience_in(seconds)
        interrupts.unless_stopped(function, is_patient=True)


@contextlib.contextmanager
def exit_as_error() -> Iterator[None]:
    """Around an environment's code, whose `sys.exit(0)` would pass for a finished run."""
    try:
        yield
    except SystemExit as error:
        raise MatineeError(f"The environment called sys.exit({error.code!r}).") from error
