"""An agent is three pure functions over one state tree: `init`, `act` and `learn`."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import struct

from ..networks.actor_critic import SIDES, ActorCritic, Side, next_memory
from ..networks.distributions import draw_noise
from ..utils.actions import Action
from ..utils.axes import Axis, device_count, total
from ..utils.backend import apply_if, on_accelerator
from ..utils.block import Block
from ..utils.errors import MatineeError
from ..utils.specs import EnvSpec, Tree
from .idle import idle_settings
from .model import Model
from .optimizer import make_optimizer
from .reward_scale import RewardScale
from .settings import AgentSettings

Metrics: TypeAlias = dict[str, jax.Array]
Carry = TypeVar("Carry")
UNRESOLVED = "Call agent.resolve(spec, num_envs) first."


class State(struct.PyTreeNode):
    """All that learning needs. Only `replay` differs between devices: its first axis is lanes."""

    model: Model
    optimizer: optax.OptState
    updates: jax.Array  # uint32: gradient steps so far
    extra: Tree = None  # whatever else an algorithm keeps
    replay: Any = None
    rewards: RewardScale | None = None

    @property
    def reward_unit(self) -> Any:
        """What one unit of the critic's rewards is in the environment's."""
        return self.rewards.unit if self.rewards else 1.0

    def after_rewards(self, block: Block, axis: Axis) -> Self:
        """The state with this block's rewards taken into their scale, if it keeps one."""
        return self.replace(rewards=self.rewards and self.rewards.after(block, axis))


class Loss(NamedTuple):
    """A loss and its metrics, each per sample; `descend` takes the weighted means."""

    value: jax.Array
    metrics: Metrics
    collections: dict[str, Tree] | None = None  # from `Model.training_features`


@dataclass(frozen=True, kw_only=True)
class Agent(AgentSettings):
    """The shared parts. A new algorithm overrides `learn`, and perhaps `init` and `act`."""

    # Whether it may act with the weights of one phase earlier, and so act while it learns.
    off_policy: ClassVar[bool] = False
    usual_envs: ClassVar[int] = 16

    @property
    def default_envs(self) -> int:
        """The environments of a run that gives no number, unless `for_accelerator` wants more."""
        return self.preferred_envs or self.usual_envs

    def for_accelerator(
        self, spec: EnvSpec, steps: int, num_envs: int | None, most_envs: int
    ) -> tuple[Self, int]:
        """The agent and its number of JAX environments, sized for `steps` on an accelerator.

        `num_envs` is the user's choice, if any; `most_envs` leaves room for the other seeds.
        `resolve` then chooses whatever is still open.
        """
        return self, num_envs or self.default_envs

    def resolve(self, spec: EnvSpec, num_envs: int) -> Self:
        """The agent with every open setting chosen. The other methods expect this."""
        shared = ("learning_rate", "gamma", "hidden", "activation")
        usual = {name: getattr(AgentSettings, name) for name in shared}
        decays = self.optimizer is None and not callable(self.learning_rate)
        schedule = "linear" if decays else "constant"
        return self.with_defaults(**usual, schedule=schedule, rollout=128, layer_norm="none")

    def idle_settings(self, spec: EnvSpec) -> dict[str, str]:
        """The settings that can have no effect here, each with the reason and the remedy."""
        return idle_settings(self, spec)

    def refuse_idle_settings(self, spec: EnvSpec) -> None:
        """Raise if one of those is not at its default. A stored run goes on whatever it says."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        for name, reason in self.idle_settings(spec).items():
            if (value := getattr(self, name)) != defaults[name]:
                raise MatineeError(f"The setting {name}={value!r} would be ignored: {reason}.")

    def batch_size(self, num_envs: int) -> int:
        """Transitions per gradient step, which decides whether several CPU devices pay."""
        return num_envs * (self.rollout or 1)

    def with_defaults(self, **defaults: Any) -> Self:
        """The agent with these values for the settings that are None or "auto"."""
        if self.optimizer is not None:  # which has a rate of its own
            defaults.pop("learning_rate", None)
        chosen = {name: x for name, x in defaults.items() if getattr(self, name) in (None, "auto")}
        return dataclasses.replace(self, **chosen)

    def with_traced(self, values: Mapping[str, jax.Array]) -> Self:
        """The agent with numeric settings replaced by arrays, as in a sweep under `vmap`."""
        agent = copy.copy(self)
        vars(agent).update(values)
        return agent

    def network(self, spec: EnvSpec) -> ActorCritic:
        assert self.hidden is not None and self.activation is not None, UNRESOLVED
        normalized: dict[str, tuple[Side, ...]] = {"critic": ("critic",), "both": SIDES}
        chosen = self.resolve(spec, self.default_envs) if self.layer_norm == "auto" else self
        return ActorCritic(
            spec=spec,
            hidden=self.hidden,
            critic_hidden=self.hidden if self.critic_hidden is None else self.critic_hidden,
            activation=self.activation,
            layer_norm=normalized.get(chosen.layer_norm, ()),
            residual=self.residual,
            encoder=self.encoder,
            encoder_width=self.encoder_width,
            share_encoder=self.share_encoder,
            memory=self.memory,
            memory_size=self.memory_size if self.memory else 0,
            hyper_goals=self.goal_conditioning == "hyper",
            precision=self.precision,
        )

    def init_model(self, spec: EnvSpec, key: jax.Array) -> Model:
        scaling = self.normalize_observations, self.observation_limit, self.rescale_observations
        return Model.init(self.network(spec), key, *scaling)

    def init(self, spec: EnvSpec, key: jax.Array, num_envs: int) -> State:
        model = self.init_model(spec, key)
        return State(model, make_optimizer(self).init(model.params), jnp.uint32(0))

    def adopt(self, state: State, model: Model) -> State:
        """A fresh `state` that starts from another run's weights and statistics."""
        return state.replace(model=model)

    def noise(self, state: State, key: jax.Array, steps: int) -> jax.Array:
        """One lane's randomness for `act`, [steps, ...], drawn at once because that is cheaper."""
        return draw_noise(state.model.layout, key, (steps,))

    def act(
        self, state: State, observation: Tree, mask: jax.Array, memory: jax.Array, noise: jax.Array
    ) -> tuple[Action, Tree, jax.Array]:
        """For a batch of lanes: the action, extras for the block, and the next memory.

        On host environments `state` comes without its optimiser and replay.
        """
        model = state.model
        features = model.features(observation, memory, sides=SIDES if self.memory else ("actor",))
        action = model.distribution(features[0], mask).sample(noise)
        return action, None, next_memory(features)

    def learn(
        self, state: State, block: Block, key: jax.Array, progress: Any = 0.0, axis: Axis = None
    ) -> tuple[State, Metrics]:
        """Learn from one block, and report scalars.

        `progress` runs from 0 to 1 over the run. Under `shard_map`, `axis` names the devices:
        each has its own lanes of the block, and all have the same `key`. The scalars are logged
        with the weight of the steps that `state.updates` gained, which `descend` counts.
        """
        raise NotImplementedError(f"{type(self).__name__} must define learn().")

    def descend(
        self,
        state: State,
        loss: Callable[[Model], Loss],
        weights: jax.Array,
        progress: Any,
        axis: Axis,
    ) -> tuple[State, Metrics]:
        """One gradient step. `weights` sum to 1 over all devices; metrics are this one's share."""

        def mean_loss(params: dict[str, Tree]) -> tuple[jax.Array, Loss]:
            result = loss(state.model.with_params(params))
            return (weights * result.value).sum(), result

        params = state.model.params
        (value, result), gradients = jax.value_and_grad(mean_loss, has_aux=True)(params)
        changes, optimizer = make_optimizer(self, axis, self._rate(state, progress)).update(
            gradients, state.optimizer, params
        )
        model = state.model.with_params(optax.apply_updates(params, changes))
        if result.collections:
            averaged = jax.tree.map(
                lambda x: (total(x, axis) / device_count(axis)).astype(x.dtype), result.collections
            )
            model = dataclasses.replace(model, collections=averaged)
        metrics = {
            name: (weights * x).sum() if jnp.ndim(x) else jnp.float32(x) / device_count(axis)
            for name, x in result.metrics.items()
        }
        state = state.replace(model=model, optimizer=optimizer, updates=state.updates + 1)
        return state, {"loss": value, **metrics}

    def rate_metric(self, state: State, progress: Any) -> Metrics:
        """The learning rate, where it is known."""
        return {} if self.optimizer else {"learning_rate": jnp.float32(self._rate(state, progress))}

    @classmethod
    def _from_recipe(cls, recipe: dict[str, Any], settings: dict[str, Any]) -> Self:
        if settings.get("optimizer") is not None:
            del recipe["learning_rate"]
        return cls(**recipe | settings)

    def _rate(self, state: State, progress: Any) -> Any:
        if self.optimizer is not None:
            return None
        assert self.learning_rate is not None, UNRESOLVED
        if callable(self.learning_rate):
            return self.learning_rate(state.updates.astype(jnp.int32))
        return self.learning_rate * (1 if self.schedule == "constant" else 1 - progress)


def repeat(
    step: Callable[[Carry, jax.Array], tuple[Carry, Metrics]],
    carry: Carry,
    count: Any,
    axis: Axis,
    stop: Callable[[Metrics], jax.Array] | None = None,
    most: int | None = None,
) -> tuple[Carry, Metrics]:
    """Call `step(carry, index)` `count` times or until `stop`; average `descend`'s metrics.

    With a Python integer as `count`, the loop has a fixed length and `jax.grad` passes through it.
    For a traced `count`, give its upper bound as `most`: an accelerator then makes that many turns
    and discards the surplus, which is quicker there than a loop of unknown length.
    """
    step = jax.jit(step)  # traced once, for the metrics' names and for the loop
    start = jnp.int32(0)
    sums = dict.fromkeys(jax.eval_shape(step, carry, start)[1], jnp.float32(0))

    def goes_on(loop: tuple) -> jax.Array:
        return (loop[0] < count) & ~loop[1]

    def turn(loop: tuple) -> tuple:
        index, _, carry, sums = loop
        carry, metrics = step(carry, index)
        stopped = jnp.bool_(False) if stop is None else stop(metrics)
        return index + 1, stopped, carry, optax.tree.add(sums, metrics)

    loop = start, jnp.bool_(False), carry, sums
    is_fixed = isinstance(count, int)
    length = count if is_fixed else most if on_accelerator() else None
    if length is None:
        loop = jax.lax.while_loop(goes_on, turn, loop)
    elif is_fixed and stop is None:
        loop = jax.lax.fori_loop(0, length, lambda _, x: turn(x), loop)
    else:
        loop = jax.lax.fori_loop(0, length, lambda _, x: apply_if(goes_on(x), turn, x), loop)
    made, _, carry, sums = loop
    return carry, {name: x / jnp.maximum(made, 1) for name, x in total(sums, axis).items()}
