"""A network together with its weights and observation statistics."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from ..networks.actor_critic import SIDES, ActorCritic, Features, Side
from ..networks.distributions import Hybrid
from ..utils.actions import ActionLayout
from ..utils.axes import Axis
from ..utils.specs import EnvSpec, Real, Tree, leaves, map_leaves
from ..utils.statistics import RunningStatistics


@struct.dataclass
class Model:
    """Takes raw observations, so collection, learning and export cannot normalise differently."""

    network: ActorCritic = struct.field(pytree_node=False)
    limit: float = struct.field(pytree_node=False)  # normalised observations are clipped to this
    params: dict[str, Tree]
    collections: dict[str, Tree]  # Flax variables that are not learned, such as BatchNorm's
    statistics: RunningStatistics  # of real-valued leaves, by path
    returns: RunningStatistics | None = None  # for a critic that learns them standardised

    @classmethod
    def init(cls, network: ActorCritic, key: jax.Array, normalize: bool, limit: float) -> Self:
        spec = network.spec
        variables = network.init(key, *network.blank_inputs(1))
        tracked = {
            path: jnp.zeros(leaf.shape)
            for path, leaf in leaves(spec.observation).items()
            if normalize and isinstance(leaf, Real)
        }
        collections = {name: part for name, part in variables.items() if name != "params"}
        params = dict(variables["params"])
        return cls(network, limit, params, collections, RunningStatistics.init(tracked))

    @property
    def spec(self) -> EnvSpec:
        return self.network.spec

    @property
    def layout(self) -> ActionLayout:
        return self.network.layout

    def with_params(self, params: dict[str, Tree]) -> Self:
        """The model with these groups of weights in place of its own."""
        return dataclasses.replace(self, params=self.params | params)

    def side_params(self, side: Side) -> dict[str, Tree]:
        """The groups of weights that one side uses."""
        return {name: p for name, p in self.params.items() if name.startswith((side, "shared"))}

    def observe(self, observation: Tree, valid: jax.Array, axis: Axis = None) -> Self:
        """The model with a batch of observations taken into its statistics."""
        tracked = {
            path: x for path, x in leaves(observation).items() if path in self.statistics.mean
        }
        return dataclasses.replace(self, statistics=self.statistics.update(tracked, valid, axis))

    def features(
        self,
        observation: Tree,
        memory: jax.Array,
        load: jax.Array | None = None,
        sides: tuple[Side, ...] = SIDES,
    ) -> tuple[Features, ...]:
        """See `ActorCritic.features`. The actor alone needs no privileged leaves."""
        return self._apply("features", self._prepare(observation, sides), memory, load, sides)

    def training_features(
        self, observation: Tree, memory: jax.Array, load: jax.Array | None, key: jax.Array
    ) -> tuple[tuple[Features, ...], dict[str, Tree]]:
        """Both sides' features with dropout and batch statistics on, and the new collections."""
        inputs = self._prepare(observation, SIDES), memory, load
        mutable = list(self.collections)
        return self._apply("features", *inputs, train=True, rngs={"dropout": key}, mutable=mutable)

    def distribution(self, features: Features, mask: jax.Array) -> Hybrid:
        return self._apply("distribution", features, mask)

    def value(self, features: Features) -> jax.Array:
        return self._apply("value", features)

    def q(self, features: Features, continuous: jax.Array, options: jax.Array) -> jax.Array:
        return self._apply("q", features, continuous, options)

    def _prepare(self, observation: Tree, sides: tuple[Side, ...]) -> Tree:
        def prepare(path: str, leaf: Any, x: jax.Array) -> jax.Array:
            if path in self.statistics.mean:
                digits, mean, variance = vars(self.statistics).values()
                x = RunningStatistics(digits, mean[path], variance[path]).normalize(x, self.limit)
            return x.astype(self.network.precision) if isinstance(leaf, Real) else x

        spec = self.spec.observation if "critic" in sides else self.spec.visible
        return map_leaves(prepare, spec, observation)

    def _apply(self, method: str, *args: Any, **kwargs: Any) -> Any:
        params = {
            name: group
            if "_head" in name
            else jax.tree.map(lambda x: x.astype(self.network.precision), group)
            for name, group in self.params.items()
        }
        variables = {"params": params, **self.collections}
        return self.network.apply(variables, *args, method=method, **kwargs)
