"""Looking inside a model, from observations as an environment gives them, one or many."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..networks.actor_critic import Features, Side
from ..networks.distributions import Hybrid, one_hot
from ..utils.errors import MatineeError
from ..utils.specs import Shape, Tree, leaves, map_leaves
from ..utils.trees import merge_axes
from ..utils.values import as_given, in_declared_types, narrow, numbers, pick_lane
from .model import Model
from .ppo.values import expected_return

# Rows for one call. Fewer are padded to a power of two, so that few sizes are ever compiled.
_MOST_ROWS = 1024

# From the model, each side's features and any further rows, to a tree of results [rows, ...].
Reader = Callable[..., Tree]


@dataclass(frozen=True)
class ActionDistribution:
    """A policy's distribution over actions, as NumPy arrays with the observations' batch [...].

    Each continuous dimension is mean + std * noise, where -1 and 1 stand for the action's bounds.
    SAC, and PPO with `squash`, then apply tanh. Each discrete branch is a categorical distribution.

    Example:
        distribution = policy.action_distribution(observation)
        distribution.probabilities  # such as [0.9, 0.1]
        distribution.log_prob(1)  # log(0.1)
    """

    probabilities: np.ndarray  # [..., options], the branches side by side as in a mask
    mean: np.ndarray  # [..., dimensions]
    std: np.ndarray  # [..., dimensions]
    entropy: np.ndarray  # [...], in nats, before any tanh
    mode: Tree  # the deterministic action, in the environment's form
    _hybrid: Hybrid = field(repr=False)

    def log_prob(self, action: Tree) -> np.ndarray:
        """[...], of an action in the environment's form for each observation.

        Densities are per unit of the range from -1 to 1, not per unit of the environment's.
        """
        actions = actions_for(self._hybrid.layout.spec.action, action, np.shape(self.entropy))
        return np.asarray(_log_prob(self._hybrid, actions))[()]

    @classmethod
    def of(cls, readings: tuple) -> ActionDistribution:
        """From what `read_distribution` gave."""
        hybrid, probabilities, entropy, mode = readings
        spec = hybrid.layout.spec.action
        mode = in_declared_types(spec, mode)
        if not np.ndim(entropy):
            mode = pick_lane(spec, jax.tree.map(lambda x: x[None], mode), 0)
        return cls(probabilities, hybrid.mean, np.exp(hybrid.log_std), entropy, mode, hybrid)


def is_list_of_trees(spec: Tree, value: Any) -> bool:
    """Whether this is a list of whole dicts or tuples, and not one tree of batched leaves."""
    is_list = isinstance(spec, dict | tuple) and isinstance(value, list)
    return is_list and any(isinstance(item, Mapping | tuple) for item in value[:1])


def as_batch(spec: Tree, value: Any, name: str) -> tuple[Tree, Shape]:
    """`value` as finite arrays of the stored types, and the shape of their batch."""
    if is_list_of_trees(spec, value):
        items = [as_given(spec, item, path=name) for item in value]
        value = map_leaves(lambda _path, _leaf, *rows: np.stack(rows), spec, *items)
    if not math.prod(batch := _leading_axes(spec, value, name)):
        raise MatineeError(f"The batch of {name}s is empty.")

    def stored(path: str, leaf: Any, array: np.ndarray) -> np.ndarray:
        if not np.isfinite(array := narrow(leaf, array, path)).all():
            raise MatineeError(f"The {path} is not finite.")
        return array

    return map_leaves(stored, spec, as_given(spec, value, batch, path=name), path=name), batch


def actions_for(spec: Tree, action: Any, batch: Shape) -> Tree:
    actions, own = as_batch(spec, action, "action")
    if own != batch:
        raise MatineeError(
            f"Give one action for each observation. The actions have the batch shape {own}, and "
            f"the observations {batch}."
        )
    return actions


def look(
    model: Model, read: Reader, sides: tuple[Side, ...], batch: Shape, episode: bool, *rows: Tree
) -> Tree:
    """What `read` gives, as NumPy arrays [*batch, ...]. `rows` begin with the observations."""
    remembers, count = bool(model.network.memory), math.prod(batch)
    if (remembers and not episode) or (episode and len(batch) != 1):
        raise MatineeError(
            "Give a list of one episode's observations from its first step on, with episode=True. "
            "A policy with memory needs that, since its answer depends on the steps before."
        )
    rows, results = merge_axes(rows, len(batch)), []
    size = 2 ** math.ceil(math.log2(count if remembers else min(count, _MOST_ROWS)))
    for start in range(0, count, size):
        places = np.minimum(np.arange(start, start + size), count - 1)
        part = jax.tree.map(functools.partial(np.take, indices=places, axis=0), rows)
        results.append(_read(model, read, sides, *part))

    def joined(*parts: jax.Array) -> np.ndarray:
        whole = np.concatenate(parts)[:count]
        return whole.reshape(batch + whole.shape[1:])[()]

    return jax.tree.map(joined, *jax.device_get(results))


def read_value(model: Model, features: tuple[Features, ...]) -> jax.Array:
    return expected_return(model, features[-1])


def read_q(model: Model, features: tuple[Features, ...], action: Tree) -> jax.Array:
    return _mean_q(model, features[-1], *model.layout.from_environment(action))


def read_q_of_mode(model: Model, features: tuple[Features, ...], mask: jax.Array) -> jax.Array:
    return _mean_q(model, features[-1], *model.distribution(features[0], mask).mode())


def read_distribution(model: Model, features: tuple[Features, ...], mask: jax.Array) -> tuple:
    hybrid = model.distribution(features[0], mask)
    mode = model.layout.to_environment(hybrid.mode())
    return hybrid, hybrid.probabilities, hybrid.entropy().sum(-1), mode


def read_encoded(model: Model, features: tuple[Features, ...]) -> jax.Array:
    return features[0].encoded.astype(jnp.float32)


def read_actor_hidden(model: Model, features: tuple[Features, ...]) -> jax.Array:
    return model.hidden(features[0], "actor").astype(jnp.float32)


def read_critic_hidden(model: Model, features: tuple[Features, ...]) -> jax.Array:
    return model.hidden(features[0], "critic").astype(jnp.float32)


# The weights are an argument, so that each new policy of a run reuses the compiled code.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _read(
    model: Model, read: Reader, sides: tuple[Side, ...], observation: Tree, *rest: Tree
) -> Tree:
    count = len(jax.tree.leaves(observation)[0])
    memory = jnp.zeros((count, 2 * model.network.memory_size))
    if not model.network.memory:
        return read(model, model.features(observation, memory, sides=sides), *rest)
    steps, memory = jax.tree.map(lambda x: x[:, None], (observation, memory))
    features = model.features(steps, memory, jnp.zeros((count, 1), bool), sides)
    return read(model, merge_axes(features), *rest)


@jax.jit
def _log_prob(hybrid: Hybrid, action: Tree) -> jax.Array:
    return hybrid.log_prob(hybrid.layout.from_environment(action)).sum(-1)


def _mean_q(model: Model, critic: Features, continuous: Any, discrete: Any) -> jax.Array:
    return model.q(critic, continuous, one_hot(discrete, model.layout.branches)).mean(0)


def _leading_axes(spec: Tree, value: Any, name: str) -> Shape:
    """By the first leaf. A value of another structure is left for `as_given` to refuse."""
    while isinstance(spec, dict | tuple):
        keys = spec if isinstance(spec, dict) else range(len(spec))
        key = next(key for key in keys if leaves(spec[key]))
        try:
            spec, value = spec[key], value[key]
        except LookupError, TypeError:
            return ()
    shape = numbers(value, None, name).shape
    return shape[: max(len(shape) - len(spec.shape), 0)]
