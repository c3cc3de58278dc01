"""Replay: each lane's rows in time order, every frame stored once, written in place."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ..utils.block import Block
from ..utils.specs import Tree
from ..utils.trees import count_bytes, select, take

# Final observations get a slot for every row while that takes less than this, and at least a slot
# for every eighth row. A cut row whose final observation has been overwritten is not learned from.
_FINAL_BYTES = 2**24
_ROWS_PER_FINAL = 8


class Places(NamedTuple):
    """Where some rows lie in a `Replay`. Both fields are int32 [B]."""

    lane: jax.Array
    age: jax.Array  # 0 for a lane's newest row


class Replay(struct.PyTreeNode):
    """Every array has the lanes as its first axis, so that devices can each hold their own.

    Example:
        replay = Replay.init(agent.blank_row(model), lanes=4, capacity=10_000, rollout=8)
        windows = replay.insert(block).sample(key, windows=256, length=3)  # [3, 256, ...]
    """

    rows: Block  # [L, R, ...] without successors: a row's successor is the next row, or a final
    final_number: jax.Array  # int32 [L, R]: finals written so far, this row's included
    finals: Tree  # (observation, mask) [L, F, ...]: successors of rows that were cut short
    finals_written: jax.Array  # int32 [L]
    head: jax.Array  # int32 [L]: the next row to write; it already holds its observation
    size: jax.Array  # int32 [L]
    # Whether successors are also kept at terminations, where no target needs them but a part may.
    keeps_terminal: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def init(cls, row: Block, lanes: int, capacity: int, rollout: int) -> Self:
        """Room for `capacity` transitions like the unbatched `row`, `rollout` steps at a time."""
        count = max(-(-capacity // lanes), rollout) + 1
        frame = row.observation, row.mask
        affordable = _FINAL_BYTES // (lanes * max(count_bytes(frame), 1))
        finals = min(count, max(count // _ROWS_PER_FINAL, affordable, rollout))

        def empty(example: Tree, *length: int) -> Tree:
            return jax.tree.map(lambda x: jnp.zeros((lanes, *length, *x.shape), x.dtype), example)

        rows, counter = row._replace(next_observation=None, next_mask=None), jnp.int32(0)
        counters = (empty(counter) for _ in range(3))
        return cls(empty(rows, count), empty(counter, count), empty(frame, finals), *counters)

    @classmethod
    def of_episodes(cls, rows: Block, finals: Tree) -> Self:
        """One lane that holds NumPy `rows` [N, ...], to be read and never written.

        `finals` are the observation and the mask [E, ...] that follow each of its E cut rows.
        """
        count, ends = len(rows.cut), np.cumsum(rows.cut, dtype=np.int32)
        # Finals are numbered from 1, and a lane of N rows has its head at N, which is also 0.
        finals = jax.tree.map(lambda x: np.roll(x, 1, axis=0), finals)
        counters = np.array([ends[-1], 0, count], np.int32)
        arrays = jax.tree.map(lambda x: x[None], (rows, ends, finals, *counters))
        return cls(*arrays).replace(keeps_terminal=True)

    def insert(self, block: Block) -> Self:
        """Append a block [T, L, ...]."""
        block = jax.tree.map(lambda x: x.swapaxes(0, 1), block)
        lanes, steps = block.reward.shape
        count = self.final_number.shape[1]
        places = (self.head[:, None] + jnp.arange(steps + 1)) % count

        def write(store: Tree, values: Tree, places: jax.Array) -> Tree:
            def scatter(old: jax.Array, new: jax.Array) -> jax.Array:
                index = jnp.arange(lanes)[:, None], places[:, : new.shape[1]]
                return old.at[index].set(new, mode="drop")

            return jax.tree.map(scatter, store, values)

        successors = block.next_observation, block.next_mask
        observation, mask = jax.tree.map(
            lambda now, then: jnp.concatenate([now, then[:, -1:]], axis=1),
            (block.observation, block.mask),
            successors,
        )
        rows = block._replace(
            observation=observation, mask=mask, next_observation=None, next_mask=None
        )
        has_final = self._has_final(block)
        numbers = self.finals_written[:, None] + has_final.cumsum(1)
        slots = jnp.where(has_final, numbers % self._final_slots, self._final_slots)
        return self.replace(
            rows=write(self.rows, rows, places),
            final_number=write(self.final_number, numbers, places),
            finals=write(self.finals, successors, slots),
            finals_written=numbers[:, -1],
            head=places[:, -1],
            size=jnp.minimum(self.size + steps, count - 1),
        )

    def interrupted(self) -> Self:
        """Prepare for blocks that do not continue the lanes, as when a simulator was restarted."""
        newest = jnp.arange(len(self.head)), self.head - 1
        # Its successor waits in the row that is written next, so an uncut newest row is given up.
        valid = jnp.asarray(self.rows.valid).at[newest].min(self.rows.cut[newest])
        return self.replace(rows=self.rows._replace(valid=valid))

    def sample(self, key: jax.Array, windows: int, length: int = 1, before: int = 0) -> Block:
        """Windows [before + length, windows, ...], whose row `before` is drawn uniformly."""
        return self.read(self.draw(key, windows), length, before)

    def draw(self, key: jax.Array, count: int) -> Places:
        """The places of `count` rows, drawn uniformly and with replacement."""
        lanes = len(self.head)
        drawn = jax.random.randint(key, (count,), 0, lanes * jnp.maximum(self.size[0], 1))
        return Places(drawn % lanes, drawn // lanes)

    def future(self, places: Places, key: jax.Array, horizon: int) -> Block:
        """For each place, a row [B, ...] of the same episode: itself or a later one, uniformly.

        It looks at `horizon` rows at most, the place's own included. The row is invalid if a final
        observation of its episode may have been overwritten.
        """
        goes_on = ~self.read(places, horizon).cut[:-1]
        steps = jax.random.randint(key, places.age.shape, 0, 1 + goes_on.cumprod(0).sum(0))
        later = take(self.read(Places(places.lane, places.age - steps)), 0)
        number = self.final_number[places.lane, self._index(*places)]
        return later._replace(valid=later.valid & ~self._is_overwritten(places.lane, number))

    def read(self, places: Places, length: int = 1, before: int = 0) -> Block:
        """Windows [before + length, B, ...] of consecutive rows, with row `before` at `places`.

        Rows beyond either end of a lane are invalid, and the last valid row before them is cut.
        The successor of a row with discount 0 is arbitrary, unless `keeps_terminal` is set and its
        slot has not been reused.
        """
        count = self.final_number.shape[1]
        lane, age = places.lane, places.age - jnp.arange(-before, length)[:, None]
        place = self._index(lane, age)

        def read(store: Tree, place: jax.Array) -> Tree:
            return jax.tree.map(lambda x: x.at[lane, place].get(mode="promise_in_bounds"), store)

        rows, number = read((self.rows, self.final_number), place)
        has_final = self._has_final(rows)
        following = read((self.rows.observation, self.rows.mask), (place + 1) % count)
        successors = select(has_final, read(self.finals, number % self._final_slots), following)
        overwritten = has_final & self._is_overwritten(lane, number)
        if self.keeps_terminal:  # losing only the terminations would bias the values
            overwritten &= rows.discount > 0
        valid = rows.valid & (age >= 0) & (age < self.size[lane]) & ~overwritten
        cut = rows.cut | ~valid | ~jnp.roll(valid, -1, axis=0).at[-1].set(True)
        return rows._replace(
            next_observation=successors[0], next_mask=successors[1], cut=cut, valid=valid
        )

    @property
    def _final_slots(self) -> int:
        return self.finals[1].shape[1]

    def _index(self, lane: jax.Array, age: jax.Array) -> jax.Array:
        return (self.head[lane] - 1 - age) % self.final_number.shape[1]

    def _is_overwritten(self, lane: jax.Array, final_number: jax.Array) -> jax.Array:
        return self.finals_written[lane] - final_number >= self._final_slots

    def _has_final(self, rows: Block) -> jax.Array:
        ends = rows.cut & rows.valid
        return ends if self.keeps_terminal else ends & (rows.discount > 0)
