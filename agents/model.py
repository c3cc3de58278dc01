"""A network together with its weights and observation statistics."""

import dataclasses
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from flax import struct

from ..networks.actor_critic import SIDES, ActorCritic, Features, Side
from ..networks.distributions import Hybrid
from ..utils.actions import ActionLayout
from ..utils.axes import Axis
from ..utils.joining import Joining
from ..utils.specs import Entities, EnvSpec, Image, Real, Tree, leaves, map_leaves
from ..utils.statistics import RunningStatistics, standardize
from .magnitudes import Magnitude


@struct.dataclass
class Model:
    """Takes raw observations, so collection, learning and export cannot normalise differently."""

    network: ActorCritic = struct.field(pytree_node=False)
    limit: float = struct.field(pytree_node=False)  # normalised observations are clipped to this
    params: dict[str, Tree]
    collections: dict[str, Tree]  # Flax variables that are not learned, such as BatchNorm's
    statistics: RunningStatistics  # of real-valued leaves, by path
    returns: RunningStatistics | None = None  # for a critic that learns them standardised
    magnitudes: dict[str, Magnitude] = struct.field(default_factory=dict)  # of images and entities

    @classmethod
    def init(
        cls,
        network: ActorCritic,
        key: jax.Array,
        normalize: bool,
        limit: float,
        rescale: bool = True,
    ) -> Self:
        specs = leaves(network.spec.observation) if normalize else {}
        variables = network.init(key, *network.blank_inputs(1))
        tracked = {path: np.zeros(x.shape) for path, x in specs.items() if isinstance(x, Real)}
        magnitudes = {
            path: Magnitude.init(leaf)
            for path, leaf in specs.items()
            if rescale and isinstance(leaf, Image | Entities)
        }
        statistics = RunningStatistics.init(tracked, rescale=rescale)
        collections = {name: part for name, part in variables.items() if name != "params"}
        params = dict(variables["params"])
        return cls(network, limit, params, collections, statistics, magnitudes=magnitudes)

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
        values, specs = leaves(observation), leaves(self.spec.observation)
        tracked = {path: values[path] for path in self.statistics.mean}
        magnitudes = {
            path: magnitude.after(specs[path], values[path], valid, axis)
            for path, magnitude in self.magnitudes.items()
        }
        statistics = self.statistics.update(tracked, valid, axis)
        return dataclasses.replace(self, statistics=statistics, magnitudes=magnitudes)

    @property
    def gains(self) -> dict[str, jax.Array]:
        """What the built-in encoders multiply each image and entity list by."""
        return {path: magnitude.gain for path, magnitude in self.magnitudes.items()}

    def features(
        self,
        observation: Tree,
        memory: jax.Array,
        load: jax.Array | None = None,
        sides: tuple[Side, ...] = SIDES,
    ) -> tuple[Features, ...]:
        """See `ActorCritic.features`. The actor alone needs no privileged leaves."""
        inputs = self._prepare(observation, sides), memory, load, sides
        return self._apply("features", *inputs, gains=self.gains)

    def training_features(
        self, observation: Tree, memory: jax.Array, load: jax.Array | None, key: jax.Array
    ) -> tuple[tuple[Features, ...], dict[str, Tree]]:
        """Both sides' features with dropout and batch statistics on, and the new collections."""
        inputs = self._prepare(observation, SIDES), memory, load
        training = {"train": True, "rngs": {"dropout": key}, "mutable": list(self.collections)}
        return self._apply("features", *inputs, gains=self.gains, **training)

    def distribution(self, features: Features, mask: jax.Array) -> Hybrid:
        return self._apply("distribution", features, mask)

    def value(self, features: Features) -> jax.Array:
        return self._apply("value", features)

    def q(self, features: Features, continuous: jax.Array, options: jax.Array) -> jax.Array:
        return self._apply("q", features, continuous, options)

    def _prepare(self, observation: Tree, sides: tuple[Side, ...]) -> Tree:
        spec = self.spec.observation if "critic" in sides else self.spec.visible
        values = leaves(map_leaves(lambda _path, _leaf, x: x, spec, observation))
        parts = values, self.statistics.mean, self.statistics.std
        raw, mean, std = (
            {path: part[path] for path in values if path in parts[1]} for part in parts
        )
        values |= Joining(mean).map(partial(standardize, limit=self.limit), raw, mean, std)

        def prepared(path: str, leaf: Any) -> jax.Array:
            x = values[path]
            return x.astype(self.network.precision) if isinstance(leaf, Real) else x

        return map_leaves(prepared, spec)

    def _apply(self, method: str, *args: Any, **kwargs: Any) -> Any:
        params = {
            name: group
            if "_head" in name
            else jax.tree.map(lambda x: x.astype(self.network.precision), group)
            for name, group in self.params.items()
        }
        variables = {"params": params, **self.collections}
        return self.network.apply(variables, *args, method=method, **kwargs)
