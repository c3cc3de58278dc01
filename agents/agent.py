"""An agent is three pure functions over one state tree: `init`, `act` and `learn`."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ..networks.actor_critic import SIDES, ActorCritic, Role, Side, next_memory
from ..networks.distributions import draw_noise
from ..utils.actions import Action
from ..utils.axes import Axis, device_count, total
from ..utils.block import Block
from ..utils.errors import MatineeError
from ..utils.specs import EnvSpec, Tree
from .descent import Loss, Metrics, Weights, mean_gradients
from .idle import idle_settings
from .model import Model
from .optimizer import make_optimizer, summed
from .part_calls import PartCalls
from .parts import Part
from .settings import AgentSettings
from .state import State

# Folded into keys, so that an agent draws the same numbers with and without streams.
_FOR_STREAMS = 2**31 - 3
_CRITIC_ROLES = Role(("critic",), "body"), Role(("critic",), "head")


@dataclass(frozen=True, kw_only=True)
class Agent(PartCalls):
    """The base of all agents. A new algorithm overrides `learn`, and perhaps `init` and `act`.

    An agent is a frozen dataclass of settings, and its methods are pure functions of a `State`.
    examples/new_algorithm.py is a whole one.
    """

    # Whether it may act with the weights of one phase earlier, and so act while it learns.
    off_policy: ClassVar[bool] = False
    usual_envs: ClassVar[int] = 16

    @property
    def default_envs(self) -> int:
        """The environments of a run that gives no number, unless `for_accelerator` wants more."""
        return self.preferred_envs or self.usual_envs

    @property
    def needs_groups(self) -> bool:
        """Whether a game's blocks should have `groups`, with each group's rewards for its rows."""
        return False

    def for_accelerator(
        self, spec: EnvSpec, steps: int, num_envs: int | None, most_envs: int
    ) -> tuple[Self, int]:
        """The agent and its number of JAX environments, sized for `steps` on an accelerator.

        `num_envs` is the user's choice, if any; `most_envs` leaves room for the other seeds.
        `resolve` then chooses whatever is still open.
        """
        return self, num_envs or self.default_envs

    def for_run(self, spec: EnvSpec, actions: int, time_limit: int | None) -> Self:
        """The agent for a run of so many `actions`, in episodes of at most `time_limit` actions.

        `train` calls it after `for_accelerator`. `resolve` then chooses whatever is still open.
        """
        return self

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
        return num_envs * self.rollout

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
        """The Flax module. Override this to change it, as `ActorCritic` describes."""
        normalized: dict[str, tuple[Side, ...]] = {"critic": ("critic",), "both": SIDES}
        is_open = self.layer_norm == "auto" or None in (self.hidden, self.activation)
        chosen = self.resolve(spec, self.default_envs) if is_open else self
        return ActorCritic(
            spec=spec,
            hidden=chosen.hidden,
            critic_hidden=chosen.hidden if self.critic_hidden is None else self.critic_hidden,
            activation=chosen.activation,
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
        """The first state, for `num_envs` environments."""
        model, parts, streams = self.init_model(spec, key), {}, {}
        for part, own_key in self._with_keys(key, "init"):
            own = part.init(model, own_key)
            optimizer = (
                self._optimizer_of(part).init(own.params) if part.has_loss else own.optimizer
            )
            parts[part.name] = own._replace(optimizer=optimizer)
        for index, name in enumerate(name for part in self.parts for name in part.streams()):
            other = self.init_model(spec, jax.random.fold_in(key, _FOR_STREAMS - index))
            critics = other.params_for(lambda x: x in _CRITIC_ROLES)
            streams[name] = Weights(critics, make_optimizer(self).init(critics))
        optimizer = make_optimizer(self).init(model.params)
        return State(model, optimizer, jnp.uint32(0), parts=parts, streams=streams)

    def blank_row(self, model: Model) -> Block:
        """One unbatched row of zeros with no extras or successor, as replay stores them."""
        layout, number, flag = model.layout, jnp.float32(0), jnp.bool_(False)
        return Block(
            *model.network.blank_inputs(),
            action=Action(jnp.zeros(layout.dimensions), jnp.zeros(len(layout.branches), jnp.int32)),
            extras=None,
            reward=number,
            next_observation=None,
            next_mask=None,
            discount=number,
            cut=flag,
            first=flag,
            valid=flag,
            info={name: jnp.zeros(shape, jnp.float32) for name, shape in self.info().items()},
        )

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

        On host environments `state` comes as from `for_acting`.
        """
        model = state.model
        features = model.features(observation, memory, sides=SIDES if self.memory else ("actor",))
        action = model.distribution(features[0], mask).sample(noise)
        return action, None, next_memory(features)

    def learn(
        self,
        state: State,
        block: Block,
        key: jax.Array,
        progress: ArrayLike = 0.0,
        axis: Axis = None,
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
        progress: ArrayLike,
        axis: Axis,
    ) -> tuple[State, Metrics]:
        """One step of the agent's optimiser on the model, which counts in `state.updates`.

        Args:
            loss: From the model to a `Loss` per sample [...].
            weights: [...], summing to 1 over all devices, as from `utils.axes.shares`.

        Returns:
            The next state, and this device's share of the metrics, which `repeat` sums.
        """
        return self.descend_with_parts(state, lambda x: loss(x.model), weights, progress, axis)

    def descend_with_parts(
        self,
        state: State,
        loss: Callable[[State], Loss],
        weights: jax.Array,
        progress: ArrayLike,
        axis: Axis,
    ) -> tuple[State, Metrics]:
        """As `descend`, for a loss of the model, the streams' critics and the parts' params."""
        rate, trained = self._rate(state, progress), [x for x in self.parts if x.has_loss]
        own = Weights(state.model.params, state.optimizer)
        groups = [own, *(state.parts[x.name] for x in trained), *state.streams.values()]
        norms: list[jax.Array] = []
        optimizers = [make_optimizer(self, axis, rate, norms)]
        optimizers += [self._optimizer_of(part, axis, rate) for part in trained]
        optimizers += [make_optimizer(self, axis, rate)] * len(state.streams)

        def assembled(groups: list[Weights]) -> State:
            own, *others = groups
            return state.replace(
                model=state.model.with_params(own.params).keeping_frozen(state.model),
                optimizer=own.optimizer,
                parts=state.parts | {x.name: y for x, y in zip(trained, others, strict=False)},
                streams=dict(zip(state.streams, others[len(trained) :], strict=True)),
            )

        def of_params(params: list[Tree]) -> Loss:
            return loss(
                assembled([x._replace(params=y) for x, y in zip(groups, params, strict=True)])
            )

        params = [group.params for group in groups]
        gradients, metrics, collections = mean_gradients(of_params, params, weights, axis)
        state = assembled([*map(Weights.stepped, groups, gradients, optimizers, strict=True)])
        if norms:
            metrics["gradient_norm"] = norms[0] / device_count(axis)
        if collections:
            averaged = jax.tree.map(
                lambda x: (total(x, axis) / device_count(axis)).astype(x.dtype), collections
            )
            model = dataclasses.replace(state.model, collections=averaged)
            state = state.replace(model=model.keeping_frozen(state.model))
        return state.replace(updates=state.updates + 1), metrics

    def rate_metric(self, state: State, progress: ArrayLike) -> Metrics:
        """The learning rate, where it is known."""
        return {} if self.optimizer else {"learning_rate": jnp.float32(self._rate(state, progress))}

    @classmethod
    def _from_recipe(cls, recipe: dict[str, Any], settings: dict[str, Any]) -> Self:
        if settings.get("optimizer") is not None:
            del recipe["learning_rate"]
        return cls(**recipe | settings)

    def _optimizer_of(
        self, part: Part, axis: Axis = None, rate: Any = 0.0
    ) -> optax.GradientTransformation:
        """The part's own, or else the agent's. It sums the gradients over the devices."""
        own = part.optimizer()
        return summed(own, axis) if own else make_optimizer(self, axis, rate)

    def _rate(self, state: State, progress: ArrayLike) -> Any:
        if self.optimizer is not None:
            return None
        if callable(self.learning_rate):
            return self.learning_rate(state.updates.astype(jnp.int32))
        fall = 0 if self.schedule == "constant" else (1 - self.final_rate) * progress
        return self.learning_rate * (1 - fall)
