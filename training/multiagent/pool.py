"""A policy's past selves and their ratings, as one tree for a compiled loop or for the host."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...agents.model import Model
from ...agents.selection import Selection
from ...utils.trees import select, take
from ..keys import key_for
from ..self_play import SelfPlay

RESULTS = "loss", "draw", "win"  # by the sign of the last reward, plus 1
_OPPONENTS = 2**16  # a purpose of keys
_LATEST = -1
# How much of a surprise one game between equals takes away, since both ratings move.
_CLOSING = 2 * math.log(10) / 1600


def actor_of(model: Model) -> Model:
    """Without the weights that only the critic uses, and without what only learning heeds."""
    return dataclasses.replace(model, params=model.side_params("actor"), frozen=Selection())


class Pool(NamedTuple):
    """Two opponents are in play, so that a swap leaves the episodes under way to the earlier one.

    The methods on ratings work on NumPy's arrays as well as on JAX's.
    """

    snapshots: Model  # [window, ...]
    ratings: Any  # float32 [window]
    saves: Any  # uint32: how many snapshots there have been
    playing: tuple[Model, Model]
    places: Any  # int32 [2]: which snapshot each of those is, or -1 for the learner's own weights
    swaps: Any  # uint32
    rating: Any  # float32: the learner's
    since_save: Any  # uint32, in steps
    since_swap: Any
    turn: Any  # int32 [3]: the team changes so far, the team that learns, and its steps since

    @classmethod
    def init(cls, model: Model, settings: SelfPlay) -> Pool:
        actor, zero = actor_of(model), jnp.uint32(0)
        return cls(
            snapshots=jax.tree.map(lambda x: jnp.repeat(x[None], settings.window, 0), actor),
            ratings=jnp.full(settings.window, settings.initial_elo, jnp.float32),
            saves=jnp.uint32(1),
            playing=jax.tree.map(jnp.copy, (actor, actor)),
            places=jnp.zeros(2, jnp.int32),
            swaps=zero,
            rating=jnp.float32(settings.initial_elo),
            since_save=zero,
            since_swap=zero,
            turn=jnp.array([-1, 0, 0], jnp.int32),
        )

    @property
    def slot(self) -> Any:
        """Which of `playing` the episodes get that begin now."""
        return self.swaps % 2

    def saved(self, model: Model, is_due: Any = True) -> Pool:
        """With the learner in place of the oldest snapshot."""
        window = len(self.ratings)
        place = jnp.where(is_due, self.saves % window, window)

        def put(old: jax.Array, new: jax.Array) -> jax.Array:
            return old.at[place].set(new, mode="drop")

        return self._replace(
            snapshots=jax.tree.map(put, self.snapshots, actor_of(model)),
            ratings=put(self.ratings, self.rating),
            saves=self.saves + jnp.uint32(is_due),
            since_save=jnp.where(is_due, 0, self.since_save),
        )

    def swapped(self, model: Model, seed: Any, latest: float, is_due: Any = True) -> Pool:
        """With a new opponent: the learner's `model` at the chance `latest`, or else a snapshot."""
        coin, die = jax.random.uniform(key_for(seed, _OPPONENTS, self.swaps), (2,))
        place = (die * jnp.minimum(self.saves, len(self.ratings))).astype(jnp.int32)
        drawn = select(coin < latest, actor_of(model), take(self.snapshots, place))
        is_new = is_due & (jnp.arange(2) != self.slot)
        first, second = (select(is_new[n], drawn, self.playing[n]) for n in range(2))
        return self._replace(
            playing=(first, second),
            places=jnp.where(is_new, jnp.where(coin < latest, _LATEST, place), self.places),
            swaps=self.swaps + jnp.uint32(is_due),
            since_swap=jnp.where(is_due, 0, self.since_swap),
        )

    def gains(self, opponents: Pool, results: Any) -> Any:
        """What the learner gains [2] from `results` [2, 3] against each of `opponents.playing`.

        Many games at once move a rating about as far as they would one after another.
        """
        theirs = (opponents._drawn * opponents.ratings).sum(1)
        theirs = theirs + (opponents.places == _LATEST) * opponents.rating
        expected, games = 1 / (1 + 10 ** ((theirs - self.rating) / 400)), results.sum(1)
        surprise = results[:, 2] + results[:, 1] / 2 - games * expected
        worth = (1 - (1 - _CLOSING) ** games.sum()) / _CLOSING
        return (surprise * worth / games.sum().clip(1)).astype(np.float32)

    def gaining(self, gains: Any) -> Pool:
        return self._replace(rating=self.rating + gains.sum())

    def paying(self, gains: Any) -> Pool:
        """After the two that are playing have lost those points."""
        own = (gains * (self.places == _LATEST)).sum()
        paid = (gains[:, None] * self._drawn).sum(0)
        return self._replace(ratings=self.ratings - paid, rating=self.rating - own)

    @property
    def _drawn(self) -> Any:
        return (self.places[:, None] == np.arange(len(self.ratings))).astype(np.float32)
