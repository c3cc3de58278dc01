"""One behaviour's agent: it answers the game's records, and learns as their segments close."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from ...agents.agent import Agent
from ...envs.unity.environment import UnityEnv
from ...envs.unity.errors import WaitInterrupted
from ...envs.unity.records import Records
from ...utils.errors import MatineeError
from ...utils.specs import Tree
from ..devices import resolve
from ..engine import Carry, Engine
from ..host_engine import BlockEngine
from ..interrupts import Interrupts
from ..settings import RunSettings
from ..tally import Tally
from .actor import Actor
from .collector import Collector, Episode
from .games import EDITOR, only_behavior, open_game
from .statistics import GameStatistics

# Transitions arrive a segment at a time, so smaller blocks would only mean more calls.
LEAST_ROLLOUT = 64


class UnityEngine(BlockEngine):
    """Blocks have one lane, so `agent.rollout` counts the steps of all agents in all games.

    For each of the behaviour's `Records`, call `act` and then `digest`. The games can compute
    during the second, which does the bookkeeping and the learning.
    """

    def __init__(
        self,
        agent: Agent,
        game: UnityEnv,
        name: str,
        settings: RunSettings,
        collector: Collector,
        deterministic: bool = False,
        saves_replay: bool = True,
    ) -> None:
        spec = game.specs[name]
        agent = agent.with_defaults(rollout=max(agent.resolve(spec, 1).rollout or 0, LEAST_ROLLOUT))
        agent, one_lane, placement = resolve(agent, spec, settings, 1)
        super().__init__(agent, spec, one_lane, placement)
        self.settings = dataclasses.replace(one_lane, num_envs=game.num_envs)
        self.statistics = GameStatistics()
        self.labels: dict[str, float] = {}  # further figures for every row
        self.unanswered: list[dict[str, Records]] = []  # a reset's result, for `advance`
        self._game, self._collector = game, collector
        self._deterministic, self._saves_replay = deterministic, saves_replay
        self._actor: Actor | None = None

    def act(self, records: Records) -> Tree:
        """The actions for the game."""
        if self._actor is None:
            crowd, seed = len(records.decisions.agent), self.settings.seed
            # A resumed run draws other noise than its first part did.
            start = self.iteration * self.block_steps
            self._actor = Actor(
                self.agent, self.carry.state, crowd, seed, start, self._deterministic
            )
        self._choice = self._actor.act(records)
        return self._choice.for_game

    def digest(self, records: Records, step: int, tally: Tally) -> list[Episode]:
        """Add to `tally`, which began at `step`. A step counts once its segment has closed."""
        assert self._actor
        collector, waiting = self._collector, self._collector.waiting
        episodes = collector.add(records, self._choice)
        tally.steps += collector.waiting - waiting
        for episode in episodes:
            tally.add("episode_return", episode.reward)
            tally.add("episode_length", episode.length)
        while collector.waiting >= self.block_steps and not tally.fault:
            begun = min(step + tally.steps - collector.waiting, self.steps)
            self.learn_from(collector.take(self.block_steps), begun, [tally])
            self._actor.use(self.carry.state)
        return episodes

    def advance(self, count: int, step: int, tallies: list[Tally], interrupts: Interrupts) -> None:
        """Step a game that has no other behaviour to train."""
        game, (tally,), goal = self._game, tallies, self.iteration + count
        game.should_stop = interrupts
        left = self.steps - step
        try:
            while (
                self.iteration < goal and tally.steps < left and not (tally.fault or interrupts())
            ):
                result = self.unanswered.pop() if self.unanswered else game.receive()
                name = only_behavior(game)
                game.send({name: self.act(result[name])} if result else {})
                self.statistics.add(game.drain_statistics())
                if result:
                    self.digest(result[name], step, tally)
        except WaitInterrupted:
            return
        finally:
            game.should_stop = bool

    def figures(self) -> dict[str, float]:
        return self.labels | self.statistics.drain()

    def snapshot(self, index: int) -> Carry:
        carry = super().snapshot(index)
        return carry if self._saves_replay else carry._replace(replay=None)

    def restore(self, carries: Sequence[Carry], iteration: int) -> None:
        super().restore(carries, iteration)
        if self.carry.replay is None and self.shapes.replay is not None:
            restored = self.carry
            self.start()
            self.carry = restored._replace(replay=self.carry.replay)


def unity_engine(
    agent: Agent, env: Any, settings: RunSettings, stack: contextlib.ExitStack
) -> Engine:
    """The engine of `matinee.train` for a Unity game, or the name of one."""
    if settings.seeds:
        raise MatineeError(
            "A Unity game trains one seed at a time. Leave out seeds and sweep, and start a run "
            "for each seed."
        )
    if jax.process_count() > 1 or (settings.devices or 1) > 1:
        raise MatineeError(
            "A Unity game trains on one device of one machine. To go faster, run more copies of "
            "the build with num_envs."
        )
    if settings.drop_nonfinite:
        raise MatineeError("A Unity game must send finite numbers. Leave out drop_nonfinite.")
    if settings.eval_env is None and (env == EDITOR or isinstance(env, UnityEnv)):
        if settings.eval_every:
            raise MatineeError(
                "Evaluation during training needs a game of its own, and this one cannot be "
                "opened twice. Give a build as eval_env, or leave out eval_every."
            )
        if env == EDITOR:
            settings = dataclasses.replace(settings, eval_episodes=0)
    game = open_game(env, settings.num_envs, settings.for_env, stack)
    first, collector = game.reset(settings.seed), Collector(game.settings.time_horizon)
    engine = UnityEngine(agent, game, only_behavior(game), settings, collector)
    engine.unanswered.append(first)
    return engine
