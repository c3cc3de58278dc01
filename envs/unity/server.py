"""A gRPC server for one game, which turns its calls into messages to take and to answer."""

import contextlib
import errno
import queue
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from ...utils.errors import MatineeError, require
from . import schema

grpc = require("grpc", "unity")

_FAREWELL = schema.Message(header={"status": schema.CLOSING}).SerializeToString()
# A game dials "localhost", which may mean either.
_LOOPBACK = ("127.0.0.1", "::1")


class Server(Executor):
    """Listens from the moment that it is made.

    It is also its own executor for gRPC. The standard pool will not do: the interpreter joins its
    threads before any clean-up runs, and ours spends its life waiting for the trainer's reply.
    """

    def __init__(self, address: str, port: int, max_message_mib: int) -> None:
        self.called = False
        self.lost_a_call = False  # gRPC drops an oversized message without a word to the server
        self.dismissed = threading.Event()  # the game has been told to quit
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._sent: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._answered = False
        options = {
            "grpc.max_receive_message_length": max_message_mib << 20,
            "grpc.so_reuseport": 0,  # or two trainers would share a port, and the games with it
        }
        method = {schema.METHOD: grpc.unary_unary_rpc_method_handler(self._exchange)}
        handler = grpc.method_handlers_generic_handler(schema.SERVICE, method)
        self._server = grpc.server(self, [handler], options=list(options.items()))
        hosts, self.port = _free_addresses(address, port)
        for host in hosts:
            try:
                self._server.add_insecure_port(f"{host}:{self.port}")
            except RuntimeError as error:
                raise _busy(host, self.port, "it has just been taken") from error
        threading.Thread(target=self._work, name=f"unity-{self.port}", daemon=True).start()
        self._server.start()

    def take(self, timeout: float) -> bytes | None:
        """The game's message, if it comes in time. The game then waits for `reply`."""
        try:
            return self._calls.get(timeout=timeout)
        except queue.Empty:
            return None

    def reply(self, message: bytes) -> None:
        self._replies.put(message)
        # Otherwise the caller would keep the interpreter lock, and the reply would leave late.
        self._sent.get()

    def dismiss(self) -> None:
        """Tell the game to quit, in answer to its pending call or to its next one."""
        self._replies.put(_FAREWELL)

    def close(self) -> None:
        self.dismiss()
        self._server.stop(grace=None)
        self._jobs.put(None)

    def submit(self, function: Callable[..., Any], /, *args: Any, **_: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((function, args, future))
        return future

    def _work(self) -> None:
        while job := self._jobs.get():
            function, args, future = job
            self.called, self._answered = True, False
            future.set_result(function(*args))
            if self._answered:
                self._sent.put(None)
            else:
                self.lost_a_call = True

    def _exchange(self, message: bytes, context: Any) -> bytes:
        self._calls.put(message)
        reply = self._replies.get()
        if reply is _FAREWELL:
            context.add_callback(self.dismissed.set)
            self.dismiss()  # for any further call too
        self._answered = True
        return reply


def _free_addresses(address: str, port: int) -> tuple[list[str], int]:
    """Find the port by trial binding, whose errors say more than gRPC's do."""
    hosts: list[str] = []
    with contextlib.ExitStack() as trials:
        for host in _LOOPBACK if address == "localhost" else (address,):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            try:
                trial = trials.enter_context(socket.create_server((host, port), family=family))
            except (OSError, OverflowError) as error:
                code = getattr(error, "errno", None)
                if hosts and code in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    continue  # a machine without IPv6
                raise _busy(host, port, error) from error
            port = trial.getsockname()[1]
            hosts.append(f"[{host}]" if ":" in host else host)
    return hosts, port


def _busy(host: str, port: int, reason: object) -> MatineeError:
    return MatineeError(
        f"Cannot listen for the game on {host}, port {port}: {reason}. "
        "If another trainer is using that port, stop it or choose another port."
    )
