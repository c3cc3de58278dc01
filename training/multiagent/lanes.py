"""A JAX game as lanes for the compiled loop. Whoever is not learning is part of the environment."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...agents.model import Model
from ...agents.policy import Policy
from ...envs.compiled import restarts
from ...envs.games.rules import Outcome, Position, Rules
from ...envs.lanes import TURN, CompiledLanes, Step, faults
from ...networks.distributions import draw_noise
from ...utils.backend import on_accelerator
from ...utils.specs import Shape, Tree
from ...utils.trees import merge_axes, select
from .pool import RESULTS


class Opponents(NamedTuple):
    models: tuple[Model, ...]
    slot: Any = 0  # which of them a new game gets
    rating: Any = None  # the learner's, in self-play


class Table(NamedTuple):
    """G games of A agents."""

    position: Position
    side: Any  # int32 [G]: which of the sides is learning
    slot: Any  # int32 [G]: which model plays the others
    memory: Any  # [G, A, size]: theirs


class Games(NamedTuple):
    """The state of the lanes. Its first axis is the games, which may have several lanes each."""

    table: Table
    results: Any  # float32 [G, 2, 3]: losses, draws and wins against each model
    opponents: Opponents | None = None  # lent for one rollout, and never saved with the lanes


def sides_of(rules: Rules, self_play: bool) -> list[list[int]]:
    """The sets of agents that may learn together in a game; each episode draws one of them."""
    seats, places = rules.seats, range(len(rules.seats))
    if self_play:
        teams = sorted({seat.team for seat in seats})
        return [[n for n in places if seats[n].team == team] for team in teams]
    if rules.is_turn_based:
        return [[n] for n in places]
    return [sorted(places, key=lambda n: seats[n].group)]


class GameLanes(CompiledLanes):
    """Each game has a lane for each of the M agents on a side, all of one behaviour.

    In a turn-based game a side is one agent, and a step lasts until it is to move again. So the
    rewards of the others' moves reach its own. An agent that is out of play gives invalid steps.
    """

    def __init__(
        self, rules: Rules, sides: list[list[int]], memory_size: int, info: Mapping[str, Shape]
    ) -> None:
        (self._name,) = rules.behaviors
        self._rules, self._memory_size, self._agents = rules, memory_size, len(rules.seats)
        self.spec, self.info_shapes, self.width = rules.seats[0].spec, info, len(sides[0])
        self.opponents = self._agents - self.width
        self._sides = np.array(sides)
        self._others = np.array([np.setdiff1d(range(self._agents), x) for x in sides], int)
        self._order = np.hstack([self._sides, self._others]).argsort(1)
        self._teams = np.array([seat.team for seat in rules.seats], np.float32)

    def reset(self, keys: jax.Array) -> tuple[Games, Tree, jax.Array]:
        table = self._deal(keys[:: self.width], jnp.int32(0))
        if self._rules.is_turn_based:  # there are no opponents yet to open the game
            table = self._opening_itself(table)
        results = jnp.zeros((len(table.side), 2, len(RESULTS)))
        seen, mask = merge_axes(self._own(table, table.position.views[self._name]))
        return Games(table, results), seen, mask

    def step(
        self, keys: jax.Array, state: Games, action: Tree, batch_axis: str | None = None
    ) -> tuple[Games, Step]:
        (before, results, opponents), keys = state, _split(keys[:: self.width], 3)
        action = jax.tree.map(lambda x: x.reshape(len(results), self.width, *x.shape[1:]), action)
        table, outcome = self._move(keys[0], before, action, opponents)
        if self._rules.is_turn_based:
            table, outcome = self._until_turn(keys[1], table, outcome, opponents)
        position = table.position
        was_in, is_in, reward = self._own(
            table, (before.position.present, position.present, outcome.reward)
        )
        over = outcome.over | (~is_in.any(1) & self._rules.is_turn_based)
        goes_on = is_in & ~outcome.terminated[:, None]
        fault = jnp.broadcast_to(position.fault.max(1, keepdims=True), is_in.shape)
        scalars = {}
        if opponents and opponents.rating is not None:
            is_rated = (was_in & (fault == 0)).any(1) & ~goes_on.any(1)
            sign = jnp.sign(reward.sum(1)).astype(jnp.int32)
            result = jax.nn.one_hot(sign + 1, len(RESULTS)) * is_rated[:, None]
            results += jax.nn.one_hot(table.slot, 2)[:, :, None] * result[:, None]
            figures = dict(zip(RESULTS, result.T, strict=True), elo=opponents.rating)
            scalars = {
                name: jnp.repeat(jnp.where(is_rated, x, jnp.nan)[:, None], self.width, 1)
                for name, x in figures.items()
            }

        def draw() -> Table:
            return self._start(keys[2], opponents)

        if on_accelerator():
            now = restarts.on_every_step(over, draw, table)
        else:
            now = restarts.on_demand(over, draw, table, batch_axis)
        team = self._own(table, jnp.broadcast_to(self._teams, position.present.shape))
        info = {"reward": reward, "group_reward": jnp.zeros_like(reward), "team": team}
        valid = was_in & (fault == 0)
        view, successor = (self._own(x, x.position.views[self._name]) for x in (now, table))
        step = Step(
            observation=view.observation,
            mask=view.mask,
            reward=reward,
            discount=goes_on.astype(jnp.float32),
            ended=over[:, None] | ~is_in | ~valid,
            next_observation=successor.observation,
            next_mask=successor.mask,
            valid=valid,
            fault=fault,
            scalars=scalars,
            info={name: info[name] for name in self.info_shapes},
        )
        return Games(now, results, opponents), merge_axes(step)

    def render(self, state: Games) -> np.ndarray:
        return self._rules.render(jax.tree.map(lambda x: np.asarray(x)[0], state.table.position))

    def _deal(self, keys: jax.Array, slot: jax.Array) -> Table:
        keys, count = _split(keys, 2), len(keys)
        side = jax.vmap(lambda key: jax.random.randint(key, (), 0, len(self._sides)))(keys[1])
        memory = jnp.zeros((count, self._agents, self._memory_size * bool(self.opponents)))
        slots = jnp.full(count, slot, jnp.int32)
        return Table(jax.vmap(self._rules.start)(keys[0]), side, slots, memory)

    def _start(self, keys: jax.Array, opponents: Opponents | None) -> Table:
        """New games, in which the learner is to move."""
        keys = _split(keys, 2)
        dealt = self._deal(keys[0], opponents.slot if opponents else jnp.int32(0))
        if not self._rules.is_turn_based:
            return dealt
        no = jnp.zeros(len(dealt.side), bool)
        nothing = Outcome(jnp.zeros(dealt.position.present.shape), no, no)
        table, outcome = self._until_turn(keys[1], dealt, nothing, opponents, may_join=True)
        is_ready = ~outcome.over & self._own(table, table.position.acting)[:, 0]
        return select(is_ready, table, self._opening_itself(dealt))

    def _opening_itself(self, table: Table) -> Table:
        side_of = self._sides[:, 0].argsort().astype(np.int32)
        return table._replace(side=jnp.asarray(side_of)[table.position.acting.argmax(1)])

    def _move(
        self, keys: jax.Array, table: Table, action: Tree, opponents: Opponents | None
    ) -> tuple[Table, Outcome]:
        """With the learners' `action` [G, M, ...], and the others' if all act at once."""
        if self._rules.is_turn_based:
            return self._apply(keys, table, action)
        if opponents:
            keys, reply_keys = _split(keys, 2)
            others = jnp.asarray(self._others)[table.side]
            table, reply = self._reply(reply_keys, table, others, opponents)
            action = jax.tree.map(lambda *x: jnp.concatenate(x, 1), action, reply)
        return self._apply(keys, table, _by_side(self._order, table.side, action))

    def _apply(self, keys: jax.Array, table: Table, action: Tree) -> tuple[Table, Outcome]:
        """`action` is [G, A, ...], or [G, 1, ...] for whoever is to move."""
        shape = table.position.present.shape
        action = jax.tree.map(lambda x: jnp.broadcast_to(x, shape + x.shape[2:]), action)
        position, outcome = jax.vmap(self._rules.move)(keys, table.position, {self._name: action})
        memory = jnp.where(position.present[..., None], table.memory, 0)
        return table._replace(position=position, memory=memory), outcome

    def _until_turn(
        self,
        keys: jax.Array,
        table: Table,
        outcome: Outcome,
        opponents: Opponents | None,
        may_join: bool = False,
    ) -> tuple[Table, Outcome]:
        """Let the others move until it is the learner's turn, and add up the rewards.

        A learner that is out of play has left, and waits for no turn, unless it `may_join`.
        """
        if not opponents:  # a game of one player
            return table, outcome

        def waiting(table: Table, outcome: Outcome) -> jax.Array:
            waits = (table.position.present | may_join) & ~table.position.acting
            return ~outcome.over & self._own(table, waits)[:, 0]

        def turn(loop: tuple[jax.Array, Table, Outcome]) -> tuple[jax.Array, Table, Outcome]:
            (keys, reply_keys, move_keys), table, so_far = _split(loop[0], 3), *loop[1:]
            mover = table.position.acting.argmax(1, keepdims=True)
            after, latest = self._apply(
                move_keys, *self._reply(reply_keys, table, mover, opponents)
            )
            latest = latest._replace(reward=so_far.reward + latest.reward)
            table, so_far = select(waiting(table, so_far), (after, latest), (table, so_far))
            return keys, table, so_far

        if getattr(self._rules.game, "alternates", False):
            _, table, outcome = turn((keys, table, outcome))
            is_late = waiting(table, outcome)  # the learner would make the other's move
            fault = jnp.where(is_late[:, None], faults(self.spec).index(TURN), table.position.fault)
            table = table._replace(position=table.position._replace(fault=fault))
            return table, outcome._replace(over=outcome.over | is_late)
        return jax.lax.while_loop(lambda x: waiting(*x[1:]).any(), turn, (keys, table, outcome))[1:]

    def _reply(
        self, keys: jax.Array, table: Table, seats: jax.Array, opponents: Opponents
    ) -> tuple[Table, Tree]:
        """The actions of the agents `seats` [G, N], by each game's own opponent."""
        views = table.position.views[self._name]
        (seen, mask), memory = merge_axes(_pick((views, table.memory), seats))
        layout = opponents.models[0].layout
        noise = merge_axes(jax.vmap(lambda key: draw_noise(layout, key, seats.shape[1:]))(keys))
        first, *second = (Policy(x).act(seen, mask, memory, noise) for x in opponents.models)
        if second:
            first = select(jnp.repeat(table.slot, seats.shape[1]) == 0, first, *second)
        action, memory = jax.tree.map(lambda x: x.reshape(*seats.shape, *x.shape[1:]), first)
        if math.prod(memory.shape):
            memory = jax.vmap(lambda old, at, new: old.at[at].set(new))(table.memory, seats, memory)
            table = table._replace(memory=memory)
        return table, action

    def _own(self, table: Table, values: Tree) -> Tree:
        """The learners' [G, M, ...] out of all agents' [G, A, ...]."""
        return _by_side(self._sides, table.side, values)


def _by_side(seats: np.ndarray, side: jax.Array, values: Tree) -> Tree:
    """Of `values` [G, A, ...], for each game those at the `seats` [sides, N] of its side."""
    if len(seats) > 1:
        return _pick(values, jnp.asarray(seats)[side])
    is_in_order = (seats[0] == np.arange(seats.shape[1])).all()
    return values if is_in_order else jax.tree.map(lambda x: x[:, seats[0]], values)


def _pick(values: Tree, seats: jax.Array) -> Tree:
    return jax.tree.map(lambda x: jax.vmap(lambda row, at: row[at])(x, seats), values)


def _split(keys: jax.Array, count: int) -> jax.Array:
    """[count, G]"""
    return jax.vmap(lambda key: jax.random.split(key, count), out_axes=1)(keys)
