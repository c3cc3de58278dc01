"""One running game: its handshake, its messages, and what happens when it stops sending them."""

import contextlib
import logging
import subprocess
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import psutil

from ...utils.errors import MatineeError
from ..host.processes import kill
from . import process, schema
from .errors import BadMessage, GameFailed, GameQuit, WaitInterrupted
from .schema import Proto
from .server import Server
from .settings import UnitySettings
from .versions import COMMUNICATOR, Versions

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_MAX_REPLY_BYTES = 4 << 20  # gRPC's default, which games keep


class Crashed(GameFailed):
    """The process ended without a word, after it had connected."""


class Game:
    """A build, which is started at once, or the editor if `build` is None."""

    def __init__(self, build: Path | None, index: int, port: int, settings: UnitySettings) -> None:
        self.build, self.index, self.settings = build, index, settings
        self.name = f"The game {build.name} (number {index})" if build else "The Unity editor"
        self.seed = 0
        self.restarts: list[float] = []
        self._start(port)

    def _start(self, port: int) -> None:
        settings = self.settings
        self.versions: Versions | None = None
        self.missing_capabilities: list[str] = []
        self.behaviors: dict[str, Proto] = {}  # each is described once only
        self.output: Proto = None  # the message that awaits our reply
        self.outbox = b""  # side-channel frames for that reply
        self.running = self._hung = False
        self._family: list[psutil.Process] = []
        self._process: subprocess.Popen[bytes] | None = None
        self.server = Server(settings.bind_address, port, settings.max_message_mib)
        try:
            if self.build:
                self._process = process.launch(self.build, self.server.port, self.index, settings)
        except BaseException:
            self.server.close()
            raise

    def receive(self, greeting: Callable[[Game], bytes], should_stop: Callable[[], bool]) -> Proto:
        """Wait for the next `output`. A new game first gets the frames of `greeting`."""
        while self.output is None:
            content = self._take(should_stop)
            for behavior in content.hello.behaviors:
                self.behaviors[behavior.name] = behavior
            if self.versions is None:
                self._welcome(content.hello)
            elif not self.running:
                self.running, self.outbox = True, greeting(self) + self.outbox
                self.send(schema.Message(), reset=True)
            elif content.HasField("output"):
                self.output = content.output
            else:
                raise BadMessage(
                    f"{self.name} sent a message with no records in the middle of the run. "
                    f"Is a second game using port {self.server.port}?"
                )
        return self.output

    def send(self, reply: Proto, reset: bool = False) -> None:
        reply.header.status = schema.OK
        # Assigning marks the input as present even if it is empty, which the game depends on.
        content = reply.to_game.input
        content.command, content.side_channels = int(reset), self.outbox
        data = reply.SerializeToString()
        if len(data) > _MAX_REPLY_BYTES:
            raise MatineeError(
                f"A reply of {len(data):,} bytes is above the 4 MiB that a game accepts. "
                "Spread large side-channel messages over several steps."
            )
        self.output, self.outbox = None, b""
        self.server.reply(data)

    def restart(self, crash: Crashed) -> None:
        settings, now = self.settings, time.monotonic()
        recent = sum(now - moment < settings.restart_period for moment in self.restarts)
        limits = (
            (len(self.restarts), settings.max_restarts, "in all (max_restarts)"),
            (
                recent,
                settings.restarts_per_period,
                f"in {settings.restart_period:g} s (restarts_per_period)",
            ),
        )
        for used, limit, span in limits:
            if limit is not None and used >= limit:
                raise GameFailed(f"{crash} It has reached the limit of {limit} restarts {span}.")
        log.warning("%s Restarting it.", crash)
        self.restarts.append(now)
        self.server.close()
        if (path := process.log_file(settings, self.index)) and path.exists():
            path.replace(path.with_stem(f"{path.stem}-crash-{len(self.restarts)}"))
        self._start(self.server.port if settings.port else 0)

    def dismiss(self) -> None:
        """Ask the game to quit. `close` must follow."""
        self._family = process.family(self._process) if self._process else []
        self.server.dismiss()

    def close(self, deadline: float) -> None:
        """Give a responsive game until `deadline` to quit by itself, and then end it."""
        try:
            seconds = deadline - time.monotonic() if self.server.called and not self._hung else 0
            if self._process:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(seconds)
            else:
                self.server.dismissed.wait(min(seconds, 1))
        finally:
            kill(self._family)
            if self._process:
                self._process.wait()
            self.server.close()

    def _welcome(self, hello: Proto) -> None:
        self.versions = Versions.parse(hello.communicator_version, hello.package_version)
        names = [field.name for field in hello.capabilities.DESCRIPTOR.fields]
        self.missing_capabilities = [n for n in names if not getattr(hello.capabilities, n)]
        ours = {
            "seed": self.seed,
            "communicator_version": COMMUNICATOR,
            "package_version": metadata.version("matinee"),
            "capabilities": dict.fromkeys(names, True),
            "num_areas": self.settings.num_areas,
        }
        reply = schema.Message(header={"status": schema.OK}, to_game={"hello": ours})
        self.server.reply(reply.SerializeToString())

    def _take(self, should_stop: Callable[[], bool]) -> Proto:
        # Time is counted in polls, so a suspended trainer or a sleeping laptop blames no game.
        waited = 0.0
        while (data := self.server.take(_POLL_SECONDS)) is None:
            waited += _POLL_SECONDS
            if should_stop():
                raise WaitInterrupted("Stopped while waiting for the game.")
            self._check_alive(waited)
        try:
            message = schema.Message.FromString(data)
        except schema.DecodeError as error:
            raise BadMessage(f"{self.name} sent a malformed message: {error}.") from error
        if message.header.status == schema.CLOSING:
            self.server.dismiss()
            raise GameQuit(f"{self.name} {'quit' if self.build else 'left play mode'}.")
        if message.header.status != schema.OK:
            raise BadMessage(
                f"{self.name} sent a malformed message, with status {message.header.status}."
            )
        return message.from_game

    def _check_alive(self, waited: float) -> None:
        settings, connected = self.settings, self.server.called
        path = process.log_file(settings, self.index) if self.build else None
        clues = f" Its log is {path}." if path else ""
        if self.server.lost_a_call:
            clues += (
                " Its last message was cut off, or above the limit of "
                f"{settings.max_message_mib} MiB (max_message_mib)."
            )
        if self._process and (code := self._process.poll()) is not None:
            if connected or self.restarts:
                raise Crashed(f"{self.name} crashed with exit code {code}.{clues}")
            raise GameFailed(
                f"{self.name} exited with code {code} before it connected. "
                f"On a machine with no display, set no_graphics.{clues}"
            )
        if waited < settings.timeout:
            return
        self._hung = True
        if connected:
            raise GameFailed(
                f"{self.name} has sent nothing for {settings.timeout:g} s. It is hung or paused, "
                f"or no agent asks for decisions. If it is only slow, raise the timeout.{clues}"
            )
        action = "Check" if self.build else "Press Play once the trainer is listening, and check"
        raise GameFailed(
            f"{self.name} did not connect to port {self.server.port} within {settings.timeout:g} s."
            f" {action} that the scene has an agent whose Behavior Type is Default. "
            f"If it is only slow, raise the timeout.{clues}"
        )
