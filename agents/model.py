"""A network together with its weights and observation statistics."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, Self

import jax
import numpy as np
from flax import struct

from ..networks.actor_critic import SIDES, ActorCritic, Features, Role, Side
from ..networks.distributions import Hybrid
from ..networks.preparation import standardized
from ..utils.actions import ActionLayout
from ..utils.axes import Axis
from ..utils.specs import Entities, EnvSpec, Image, Real, Tree, leaves
from ..utils.statistics import RunningStatistics
from .magnitudes import Magnitude
from .selection import Selection, select_weights, with_leaves_of

_NOTHING = Selection()


@struct.dataclass
class Model:
    """An `ActorCritic` with its weights and its observation statistics.

    Its methods take raw observations, so collection, learning and export cannot normalise
    differently. It is a JAX tree, and a method that changes it returns a new model.

    Example:
        model = PPO().init_model(spec, key)
        observation, mask, memory = model.network.blank_inputs(4)
        actor, critic = model.features(observation, memory)
        distribution, values = model.distribution(actor, mask), model.value(critic)
    """

    network: ActorCritic = struct.field(pytree_node=False)
    limit: float = struct.field(pytree_node=False)  # normalised observations are clipped to this
    params: dict[str, Tree]
    collections: dict[str, Tree]  # Flax variables that are not learned, such as BatchNorm's
    statistics: RunningStatistics  # of real-valued leaves, by path
    returns: RunningStatistics | None = None  # for a critic that learns them standardised
    magnitudes: dict[str, Magnitude] = struct.field(default_factory=dict)  # of images and entities
    frozen: Selection = struct.field(pytree_node=False, default=_NOTHING)  # what must not change

    @classmethod
    def init(
        cls,
        network: ActorCritic,
        key: jax.Array,
        normalize: bool,
        limit: float,
        rescale: bool = True,
    ) -> Self:
        """A model with new weights, and with statistics that have seen nothing.

        Args:
            network: The Flax module, from `Agent.network`.
            key: Draws the weights.
            normalize: Whether to keep statistics of the observations and apply them.
            limit: Standardised values are clipped to plus or minus this.
            rescale: Whether to adapt to extreme sizes too, and give images and entities gains.
        """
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

    def select(self, names: Collection[str]) -> Selection:
        """The weights with these names, such as "encoder", "actor" or "critic_body"."""
        return select_weights(self.network, self.params, names)

    def with_selection_of(self, other: Model, chosen: Selection) -> Self:
        """The model with the other's `chosen` weights, and the statistics that go with them."""

        def merged(ours: dict[str, Tree], theirs: dict[str, Tree], names: tuple) -> dict:
            return {name: theirs[name] if name in names else x for name, x in ours.items()}

        return dataclasses.replace(
            self,
            params=merged(self.params, other.params, chosen.groups),
            collections={
                kind: merged(ours, other.collections[kind], chosen.groups)
                for kind, ours in self.collections.items()
            },
            statistics=with_leaves_of(self.statistics, other.statistics, chosen.leaves),
            returns=other.returns if chosen.has_returns else self.returns,
            magnitudes=merged(self.magnitudes, other.magnitudes, chosen.leaves),
        )

    def keeping_frozen(self, before: Model) -> Self:
        """The model with whatever is `frozen` as it was `before`. No gradient reaches that."""
        return self.with_selection_of(before, self.frozen) if self.frozen.groups else self

    def side_params(self, side: Side) -> dict[str, Tree]:
        """The groups of weights that one side uses."""
        return self.params_for(lambda role: side in role.sides)

    def params_for(self, is_wanted: Callable[[Role], bool]) -> dict[str, Tree]:
        """The network's groups of weights that have a wanted role."""
        roles = self.network.roles
        return {
            name: x for name, x in self.params.items() if name in roles and is_wanted(roles[name])
        }

    def observe(self, observation: Tree, valid: jax.Array, axis: Axis = None) -> Self:
        """The model with a batch of observations taken into its statistics.

        `valid` has the shape of the batch and marks the rows that count. `axis` names the devices'
        axis, over which the statistics are then shared.
        """
        values, specs = leaves(observation), leaves(self.spec.observation)
        tracked = {path: values[path] for path in self.statistics.mean}
        magnitudes = {
            path: magnitude.after(specs[path], values[path], valid, axis)
            for path, magnitude in self.magnitudes.items()
        }
        statistics = self.statistics.update(tracked, valid, axis)
        model = dataclasses.replace(self, statistics=statistics, magnitudes=magnitudes)
        return model.keeping_frozen(self)

    @property
    def gains(self) -> dict[str, jax.Array]:
        """What the built-in encoders multiply each image and entity list by."""
        return {path: magnitude.gain for path, magnitude in self.magnitudes.items()}

    def prepare(self, observation: Tree, sides: tuple[Side, ...] = SIDES) -> Tree:
        """The observation as `ObservationEncoder` takes it, for a part with a network of its own.

        If the agent normalises observations, a real leaf becomes clip((x - mean) / std, ±limit).
        Real leaves are float32 in any precision, and the other leaves stay as they are stored.

        Args:
            observation: A tree like `spec.observation`, with any leading axes.
            sides: With ("actor",), the privileged leaves are left out, as in `spec.visible`.

        Example:
            encoder = ObservationEncoder(model.spec.observation)
            inputs = model.prepare(observation)  # leaves of [B, ...]
            variables = encoder.init(key, inputs)
            features = encoder.apply(variables, inputs, gains=model.gains)  # [B, F]
        """
        return self._prepare(observation, sides, "float32")

    def features(
        self,
        observation: Tree,
        memory: jax.Array,
        load: jax.Array | None = None,
        sides: tuple[Side, ...] = SIDES,
    ) -> tuple[Features, ...]:
        """The encoded observation and the next memory, for each of `sides`.

        Args:
            observation: A tree with leaves of [..., *shape], as the environment gave it. The actor
                alone needs no privileged leaves.
            memory: [..., size], with the actor's part first. Its size is 0 without memory.
            load: For a sequence, bool [T, L]: where the state is taken from `memory`, as it is at
                the first step. With None, every row is one step from its own `memory`.
            sides: "actor", "critic" or both.
        """
        inputs = self._prepare(observation, sides, self.network.precision), memory, load, sides
        return self._apply("features", *inputs, gains=self.gains)

    def training_features(
        self, observation: Tree, memory: jax.Array, load: jax.Array | None, key: jax.Array
    ) -> tuple[tuple[Features, ...], dict[str, Tree]]:
        """Both sides' features with dropout and batch statistics on, and the new collections.

        If all encoders are frozen, those stay off.
        """
        encoders = self.params_for(lambda role: role.stage == "encoder")
        train = not (encoders and encoders.keys() <= set(self.frozen.groups))
        inputs = self._prepare(observation, SIDES, self.network.precision), memory, load
        training = {"train": train, "rngs": {"dropout": key}, "mutable": list(self.collections)}
        return self._apply("features", *inputs, gains=self.gains, **training)

    def distribution(self, features: Features, mask: jax.Array) -> Hybrid:
        """The policy, from the actor's features and a mask [..., mask_size]."""
        return self._apply("distribution", features, mask)

    def hidden(self, features: Features, side: Side) -> jax.Array:
        """[B, H]: the last hidden layer of the actor, or of a critic of states."""
        inputs = [x for x in (features.encoded, features.goal) if x is not None]
        return self._apply(
            lambda net: (net.actor_body if side == "actor" else net.critic_body[0])(*inputs)
        )

    def value(self, features: Features) -> jax.Array:
        """[...], from the critic's features, on the scale that the critic learns on."""
        return self.network.critic_head_kind.mean(self.predict(features)[0])

    def q(self, features: Features, continuous: jax.Array, options: jax.Array) -> jax.Array:
        """[critics, ...], for `continuous` [..., dimensions] and one-hot `options` [..., N]."""
        return self.network.critic_head_kind.mean(self.predict(features, continuous, options))

    def predict(self, features: Features, *action: jax.Array) -> jax.Array:
        """[critics, ..., N]: the whole predictions, of which `value` and `q` give the means."""
        return self._apply("predict", features, *action)

    def _prepare(self, observation: Tree, sides: tuple[Side, ...], dtype: str) -> Tree:
        spec = self.spec.observation if "critic" in sides else self.spec.visible
        return standardized(spec, observation, self.statistics, self.limit, dtype)

    def _apply(self, method: str | Callable, *args: Any, **kwargs: Any) -> Any:
        lowered = self.params_for(lambda role: role.stage != "head")  # heads stay in float32
        lowered = jax.tree.map(lambda x: x.astype(self.network.precision), lowered)
        variables = {"params": self.params | lowered, **self.collections}
        return self.network.apply(variables, *args, method=method, **kwargs)
