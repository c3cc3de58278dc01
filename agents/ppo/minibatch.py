"""What PPO's loss reads, and its division into minibatches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...utils.actions import Action
from ...utils.axes import Axis
from ...utils.block import Block
from ...utils.joining import Joining
from ...utils.specs import Tree
from ..minibatches import as_sequences, deal, picker


class Minibatch(NamedTuple):
    """What the loss needs: [B, ...], or with memory [sequence, B, ...]."""

    observation: Tree
    mask: jax.Array
    memory: jax.Array
    load: jax.Array  # where a sequence takes up the stored memory
    action: Action
    log_prob: jax.Array  # [..., ratios]: when the action was taken
    advantage: jax.Array
    target: jax.Array  # for the critic, on its own scale
    weight: jax.Array
    noise: jax.Array | None = None  # with `squash`: what the action was drawn with
    stream_targets: Any = None  # as `target`, by stream
    rows: Block | None = None  # for the parts' losses, less the observation
    features: Any = None  # from `Model.training_features`, if those losses need them too

    @classmethod
    def of_rollout(
        cls,
        rows: Block,
        advantage: jax.Array,
        target: jax.Array,
        weight: jax.Array,
        stream_targets: dict[str, jax.Array],
    ) -> Minibatch:
        """All of a rollout's samples, [T, L, ...]."""
        return cls(
            observation=rows.observation,
            mask=rows.mask,
            memory=rows.memory,
            load=jnp.roll(rows.cut, 1, axis=0),
            action=Action(rows.extras.get("drawn", rows.action.continuous), rows.action.discrete),
            log_prob=rows.extras["log_prob"],
            advantage=advantage,
            target=target,
            weight=weight,
            noise=rows.extras.get("noise"),
            stream_targets=stream_targets,
        )


def dealer(
    samples: Minibatch,
    key: jax.Array,
    epochs: int,
    minibatches: int,
    length: int | None,
    axis: Axis,
) -> Callable[[jax.Array], Minibatch]:
    """A function from a gradient step's number to its share of `samples` [T, L, ...].

    That is sequences [length, B, ...], or single rows [B, ...] if `length` is None.
    """
    joining = Joining(samples.observation, 2)
    samples = samples._replace(observation=joining.join(samples.observation))
    sequences = as_sequences(samples, min(length or 1, len(samples.weight)), minibatches)
    indices = deal(key, len(sequences.weight), epochs, minibatches, axis)
    pick = picker(sequences)

    def minibatch(index: jax.Array) -> Minibatch:
        batch = jax.tree.map(
            lambda x: x.swapaxes(0, 1) if length else x[:, 0], pick(indices[index])
        )
        return batch._replace(observation=joining.split(batch.observation))

    return minibatch
