"""Unity games as one environment, whose agents come, go and decide at their own pace."""

import atexit
import contextlib
import itertools
import logging
import os
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...utils.errors import MatineeError
from ...utils.settings import Count, check
from ...utils.specs import EnvSpec, zeros
from ..common.declare import declare
from ..parameters import Parameter
from ..records import AgentRows, GameEnv, Records, check_info
from ..settings import EnvSettings, info_shapes, refuse_new_settings
from . import channels, schema
from .behavior import Behavior
from .errors import BadMessage, GameFailed, WaitInterrupted
from .game import Crashed, Game
from .process import find_build
from .router import Router
from .sensors import Sensor
from .settings import EDITOR_PORT, UnitySettings
from .stream import Rows, Stream
from .versions import Versions

log = logging.getLogger(__name__)

_SECONDS_TO_QUIT = 5
# Each costs the trainer one more call of the policy for each step of all the games.
_MOST_SHIFTS = 4


def make(
    path: str | os.PathLike[str] | None = None,
    num_envs: int = 1,
    settings: EnvSettings | None = None,
) -> UnityEnv:
    """Start `num_envs` copies of the build at `path`, or listen for the editor if there is none.

    `settings.env_args` are the fields of `UnitySettings`. This returns without waiting.
    """
    return UnityEnv(path, num_envs, settings or EnvSettings())


def adapt(games: UnityEnv, settings: EnvSettings, owned: bool) -> UnityEnv:
    check_info(wanted := info_shapes(settings))
    refuse_new_settings(settings, wanted)
    return games


class UnityEnv(GameEnv):
    """Steps all games at once, unless told to `stagger` them. A behaviour's name has no team."""

    is_unity = True
    versions: Versions  # known after the first reset

    def __init__(
        self, path: str | os.PathLike[str] | None, num_envs: int, settings: EnvSettings
    ) -> None:
        self.settings = unity = UnitySettings(**settings.env_args)
        self.num_envs: int = check("num_envs", num_envs, Count)
        self.specs: dict[str, EnvSpec] = {}
        self.time_horizon, self.timeout = unity.time_horizon, unity.timeout
        if not path and self.num_envs > 1:
            raise MatineeError("The editor runs one game only. For several, give a build's path.")
        if settings.max_episode_steps is not None:
            raise MatineeError(
                "max_episode_steps cannot end a Unity episode. Set Max Step on the Agent instead."
            )
        if (settings.action_repeat or 1) > 1:
            raise MatineeError(
                "A Unity game takes no action_repeat. Set the Decision Period of its Decision "
                "Requester instead."
            )
        if settings.workers:
            raise MatineeError("A Unity game takes no workers. For more copies, raise num_envs.")
        check_info(info_shapes(settings))
        self._declarations = settings
        self._router = Router(unity)
        self._behaviors: dict[str, Behavior] = {}
        self._empty: dict[str, AgentRows] = {}
        self._streams: list[dict[str, Stream]] = [{} for _ in range(self.num_envs)]
        self._stream_numbers = itertools.count(1)
        self._lost: defaultdict[str, list[int]] = defaultdict(list)
        self._warned: set[str] = set()
        self._started = self._needs_actions = self._closed = False
        self._games: list[Game] = []
        self._shifts = 1
        self._shift = slice(0, None, 1)  # the games that the next receive and send are for

        build = find_build(path) if path else None
        port = unity.port if unity.port is not None else 0 if build else EDITOR_PORT
        atexit.register(self.close)
        try:
            for index in range(self.num_envs):
                self._games.append(Game(build, index, port and port + index, unity))
        except BaseException:
            self.close()
            raise
        if not build:  # nothing happens until the user acts, so no log level may hide this
            print(f"Listening on port {self.ports[0]}. Press Play in the editor.", file=sys.stderr)

    @property
    def ports(self) -> list[int]:
        return [game.server.port for game in self._games]

    @property
    def restarts(self) -> int:
        """How often a crashed game has been restarted."""
        return sum(len(game.restarts) for game in self._games)

    @property
    def teams(self) -> set[int]:
        streams = (stream for own in self._streams for stream in own.values())
        return {stream.team for stream in streams if stream.name in self.specs}

    @property
    def float_image_order(self) -> str:
        usual = "channels_first" if self.versions.sends_channels_first else "channels_last"
        return self.settings.float_image_order or usual

    def stagger(self) -> None:
        """Serve the games in shifts, so that each computes while the others get their actions.

        The shifts keep a fixed order, whichever is ready first, so a seed still gives one result.
        """
        self._shifts = min(self.num_envs, _MOST_SHIFTS)

    def sensor_names(self, behavior: str) -> tuple[str, ...]:
        """The game's name for each observation leaf. Packages 1.x leave them empty."""
        return self._behaviors[behavior].sensor_names

    def reset(self, seed: int | None = None) -> dict[str, Records]:
        """Restart every agent. On return, `specs` has at least one behaviour.

        A game takes a seed only as it connects, so only the first reset's `seed` counts.
        """
        if self._started:
            self._wait(self._games)
            self._router.forward(self._games)
            for game in self._games:
                self._abandon(game)
                game.send(schema.Message(), reset=True)
        else:
            for game in self._games:
                game.seed = (int(seed or 0) + game.index) % 2**31
            self._router.forward(self._games)
        self._started, self._needs_actions = True, False
        self._shift = slice(0, None, 1)
        result = self.receive()
        deadline = time.monotonic() + self.settings.timeout
        while not self.specs:
            if self.should_stop():
                raise WaitInterrupted("Stopped while waiting for a behaviour to appear.")
            if time.monotonic() > deadline:
                seen = sorted({s.name for streams in self._streams for s in streams.values()})
                raise GameFailed(
                    f"No agent of {' or '.join(self.settings.behaviors) or 'any behaviour'} "
                    f"appeared within {self.settings.timeout:g} s. The game has shown: {seen}."
                )
            result = self.step({})
        return result

    def send(self, actions: Mapping[str, Any]) -> None:
        if not self._needs_actions:
            raise MatineeError(
                "No game awaits actions: each send must follow a reset or a receive."
            )
        games = self._games[self._shift]
        replies = [schema.Message() for _ in games]
        waiting: defaultdict[str, list[tuple[schema.Proto, Stream]]] = defaultdict(list)
        for reply, streams in zip(replies, self._streams[self._shift], strict=True):
            for stream in streams.values():
                if stream.waiting:
                    waiting[stream.name].append((reply, stream))
        for name, targets in waiting.items():
            self._write(name, actions, targets)
        self._router.forward(self._games)
        self._needs_actions = False
        for game, reply in zip(games, replies, strict=True):
            game.send(reply)
        self._shift = slice((self._shift.start + 1) % self._shifts, None, self._shifts)

    def receive(self) -> dict[str, Records]:
        """Wait for the games' next messages. After `WaitInterrupted` it may be called again."""
        if self._needs_actions or not self._started:
            raise MatineeError("No message is on its way: each receive must follow a send.")
        self._wait(games := self._games[self._shift])
        rows: defaultdict[str, tuple[Rows, Rows]] = defaultdict(lambda: (Rows(), Rows()))
        for game, streams in zip(games, self._streams[self._shift], strict=True):
            lists = game.output.behaviors
            for full_name in lists:
                if full_name not in streams and lists[full_name].records:
                    self._discover(game)
            for full_name, stream in streams.items():
                stream.waiting = []
                if full_name in lists:
                    stream.sort(lists[full_name].records, *rows[stream.name])
        result = {}
        for name in self.specs:
            (terminals, decisions), lost = rows[name], self._lost.get(name, ())
            if terminals.records or decisions.records or lost:
                batches = self._batch(name, terminals), self._batch(name, decisions)
                result[name] = Records(np.array(lost, np.int64), *batches)
        self._lost.clear()
        self._needs_actions = True
        return result

    def set_parameters(self, parameters: Mapping[str, Parameter]) -> None:
        """Change these environment parameters from the next send or reset on, restarts included."""
        self._router.set_parameters(parameters, self._games)

    def drain_statistics(self) -> dict[str, channels.Statistic]:
        statistics, self._router.statistics = self._router.statistics, {}
        return statistics

    def close(self) -> None:
        """Tell the games to quit, end those that do not, and free the ports."""
        if self._closed:
            return
        self._closed, self._needs_actions = True, False
        atexit.unregister(self.close)
        deadline = time.monotonic() + _SECONDS_TO_QUIT
        with contextlib.ExitStack() as stack:  # closes them all, even after a second Ctrl-C
            for game in self._games:
                stack.callback(game.close, deadline)
                game.dismiss()

    def _wait(self, games: list[Game]) -> None:
        if self._closed:
            raise MatineeError("This Unity environment is closed.")
        for game in games:
            while game.output is None:
                try:
                    output = game.receive(self._greet, self.should_stop)
                except Crashed as crash:
                    game.restart(crash)
                    game.seed = (game.seed + self.num_envs) % 2**31
                    self._abandon(game)
                    self._streams[game.index] = {}
                else:
                    self._router.read(output.side_channels)

    def _greet(self, game: Game) -> bytes:
        assert game.versions
        self.versions = game.versions
        if self.warns_of_age:
            self._warn_of_age(game)
        return self._router.greeting(game)

    def _warn_of_age(self, game: Game) -> None:
        if missing := [name for name in game.missing_capabilities if self._first_time(name)]:
            log.warning(
                "The game's ML-Agents package predates %s. It trains without them.",
                ", ".join(missing).replace("_", " "),
            )
        if (problem := self.versions.support.problem) and self._first_time(problem):
            log.warning("%s", problem)

    def _first_time(self, subject: str) -> bool:
        is_new = subject not in self._warned
        self._warned.add(subject)
        return is_new

    def _abandon(self, game: Game) -> None:
        for stream in self._streams[game.index].values():
            self._lost[stream.name] += stream.abandon()

    def _discover(self, game: Game) -> None:
        """Make streams for the behaviours that are new in the game's message."""
        streams, lists = self._streams[game.index], game.output.behaviors
        for full_name in sorted(name for name in lists if name not in streams):
            if not (records := lists[full_name].records):
                continue
            if full_name not in game.behaviors:
                raise BadMessage(f"The game sent records of {full_name} but never described it.")
            stream = Stream(next(self._stream_numbers), game.behaviors[full_name])
            streams[full_name] = stream
            if not self.settings.behaviors or stream.name in self.settings.behaviors:
                self._register(Behavior(stream.actions, records[0], self._sensor))

    def _sensor(self, first: schema.Proto) -> Sensor:
        planar = self.float_image_order == "channels_first"
        return Sensor(first, self.versions.declares_channels_first, planar)

    def _register(self, behavior: Behavior) -> None:
        name = behavior.name
        known = self._behaviors.setdefault(name, behavior)
        if known.spec != behavior.spec:
            raise BadMessage(
                f"Agents of {name} differ in their sensors or actions, so they need different "
                f"Behavior Names. One has {known.spec} and another {behavior.spec}."
            )
        if name not in self.specs:
            self.specs[name] = spec = declare(behavior.spec, self._declarations)
            none = np.zeros(0, np.float32)
            mask = behavior.actions.mask([])
            columns = Rows().columns()
            self._empty[name] = AgentRows(
                observation=zeros(spec.observation, 0),
                mask=mask,
                reward=none,
                group_reward=none,
                **columns,
            )

    def _batch(self, name: str, rows: Rows) -> AgentRows:
        if not (records := rows.records):
            return self._empty[name]
        behavior = self._behaviors[name]
        mask = behavior.actions.mask(records)
        behavior.actions.check_mask(mask)
        # A declaration may have made an image a plain array, which is stored as floats.
        pairs = zip(behavior.observations(records), self._empty[name].observation, strict=True)
        observation = tuple([x.astype(like.dtype, copy=False) for x, like in pairs])
        reward, group_reward = behavior.rewards(records)
        return AgentRows(
            observation=observation,
            mask=mask,
            reward=reward,
            group_reward=group_reward,
            **rows.columns(),
        )

    def _write(
        self, name: str, actions: Mapping[str, Any], targets: list[tuple[schema.Proto, Stream]]
    ) -> None:
        """Deal one behaviour's actions out to the replies, in the order of its decisions."""
        single_vector = self.versions.single_action_vector
        controlled = name in self.specs
        if controlled:
            count = sum(len(stream.waiting) for _, stream in targets)
            rows = iter(targets[0][1].actions.encode(actions.get(name), count, single_vector))
        for reply, stream in targets:
            count = len(stream.waiting)
            if not controlled:
                idle = stream.actions.idle(stream.waiting)
                rows = iter(stream.actions.encode(idle, count, single_vector))
            add = reply.to_game.input.behaviors[stream.full_name].actions.add
            for fields in itertools.islice(rows, count):
                add(**fields)
