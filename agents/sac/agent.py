"""Soft actor-critic (Haarnoja et al., arXiv 1812.05905), for any mix of action kinds.

Continuous actions are sampled and discrete ones are summed over exactly. There is one temperature
for the continuous part and one for each branch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from ...networks.actor_critic import SIDES, ActorCritic, Features, next_memory
from ...networks.distributions import Hybrid, branch_sums, draw_noise, one_hot
from ...utils.actions import Action, ActionLayout
from ...utils.axes import Axis, device_count, own_part, shares, total
from ...utils.block import Block
from ...utils.specs import EnvSpec, Tree, branch_sizes, has_images
from ...utils.statistics import observation_metrics
from ...utils.trees import take
from ..agent import UNRESOLVED, Agent, Loss, Metrics, State, repeat
from ..idle import NO_MEMORY
from ..model import Model
from ..replay import Replay
from ..returns import n_step_bonuses, n_step_rewards
from ..reward_scale import RewardScale
from . import defaults
from .expectation import expected_q
from .settings import SACSettings

_ROUNDING = 1e-4  # of a count of updates: ten times 0.1 must make one


class Extra(NamedTuple):
    target: dict[str, Tree]  # the critics' slowly moving weights
    warmup_left: jax.Array  # int32 environment steps
    owed: jax.Array  # float32 gradient steps that are due but not yet made


@dataclass(frozen=True, kw_only=True)
class SAC(SACSettings, Agent):
    off_policy = True
    usual_envs = 4

    @classmethod
    def classic(cls, **settings: Any) -> Self:
        """The published algorithm, with the paper's settings."""
        published: dict[str, Any] = {
            "learning_rate": 3e-4,
            "schedule": "constant",
            "preferred_envs": 1,
            "gamma": 0.99,
            "rollout": 1,
            "batch": 256,
            "updates_per_step": 1.0,
            "capacity": 1_000_000,
            "n_step": 1,
            "tau": 0.005,
            "initial_temperature": 1.0,
            "continuous_entropy": -1.0,
            "hidden": (256, 256),
            "activation": "relu",
            "layer_norm": "none",
            "normalize_observations": False,
            "rescale_rewards": False,
        }
        return cls._from_recipe(published, settings)

    def for_accelerator(
        self, spec: EnvSpec, steps: int, num_envs: int | None, most_envs: int
    ) -> tuple[Self, int]:
        num_envs = num_envs or self.preferred_envs
        if self.updates_per_step is not None:  # the other sizes only suit the ratio chosen here
            return self, num_envs or defaults.FEWEST_ENVS
        envs, sizes = defaults.accelerator_sizes(
            spec, steps, num_envs or most_envs, bool(self.memory)
        )
        return self.with_defaults(**sizes), num_envs or envs

    def resolve(self, spec: EnvSpec, num_envs: int) -> Self:
        # Longer targets spread rewards sooner. But they follow replay's own actions, and the more
        # dimensions those have, the further they stray from the policy's.
        is_plain = not (has_images(spec) or self.memory or branch_sizes(spec.action))
        agent = self.with_defaults(
            **defaults.SHORT_RUN,
            n_step=1 if is_plain and ActionLayout(spec).dimensions > 2 else 3,
            # Every learning phase has a fixed cost, which eight updates or so hide.
            rollout=max(16 // num_envs, 1),
            layer_norm="critic",
            batch=64 if has_images(spec) else 256,
            capacity=100_000 if has_images(spec) or self.memory else 1_000_000,
        )
        return Agent.resolve(agent, spec, num_envs)

    def idle_settings(self, spec: EnvSpec) -> dict[str, str]:
        burns_in_vain = self.burn_in and not self.memory
        return super().idle_settings(spec) | ({"burn_in": NO_MEMORY} if burns_in_vain else {})

    def batch_size(self, num_envs: int) -> int:
        return self.batch or 1

    def network(self, spec: EnvSpec) -> ActorCritic:
        return super().network(spec).clone(q_critics=2, squash=True)

    def init_model(self, spec: EnvSpec, key: jax.Array) -> Model:
        assert self.initial_temperature is not None, UNRESOLVED
        model = super().init_model(spec, key)
        count = bool(model.layout.dimensions) + len(model.layout.branches)
        start = jnp.full(count, jnp.log(self.initial_temperature), jnp.float32)
        return model.with_params({"log_temperature": start})

    def init(self, spec: EnvSpec, key: jax.Array, num_envs: int) -> State:
        assert self.capacity and self.rollout, UNRESOLVED
        state = super().init(spec, key, num_envs)
        layout, number, flag = state.model.layout, jnp.float32(0), jnp.bool_(False)
        row = Block(
            *state.model.network.blank_inputs(),
            action=Action(jnp.zeros(layout.dimensions), jnp.zeros(len(layout.branches), jnp.int32)),
            extras=None,
            reward=number,
            next_observation=None,
            next_mask=None,
            discount=number,
            cut=flag,
            first=flag,
            valid=flag,
        )
        target = jax.tree.map(jnp.copy, state.model.side_params("critic"))
        return state.replace(
            extra=Extra(target, jnp.int32(self.warmup), jnp.float32(0)),
            replay=Replay.init(row, num_envs, self.capacity, self.rollout),
            rewards=RewardScale.init() if self.rescale_rewards else None,
        )

    def adopt(self, state: State, model: Model) -> State:
        target = jax.tree.map(jnp.copy, model.side_params("critic"))
        return state.replace(model=model, extra=state.extra._replace(target=target))

    def act(
        self, state: State, observation: Tree, mask: jax.Array, memory: jax.Array, noise: jax.Array
    ) -> tuple[Action, Tree, jax.Array]:
        action, extras, memory = super().act(state, observation, mask, memory, noise)
        if self.random_warmup:
            random = Hybrid.uniform_sample(state.model.layout, mask, noise)
            action = optax.tree.where(state.extra.warmup_left > 0, random, action)
        return action, extras, memory

    def learn(
        self, state: State, block: Block, key: jax.Array, progress: Any = 0.0, axis: Axis = None
    ) -> tuple[State, Metrics]:
        replay = state.replay.insert(block)
        state, metrics = self.learn_from(
            state.replace(replay=None),
            block,
            lambda _, key: self.sample(replay, key, axis),
            key,
            progress,
            axis,
        )
        return state.replace(replay=replay), metrics

    def learn_from(
        self,
        state: State,
        block: Block,
        sample: Callable[[jax.Array, jax.Array], Block],
        key: jax.Array,
        progress: Any,
        axis: Axis,
    ) -> tuple[State, Metrics]:
        """The updates that `block` has earned, on `sample(index, key)`: replay may be anywhere."""
        assert self.updates_per_step, UNRESOLVED
        steps = total(block.valid.sum(), axis)
        target, warmup_left, owed = state.extra
        owed += self.updates_per_step * jnp.maximum(steps - warmup_left, 0)
        most = self._most_updates(block.valid.size * device_count(axis))
        due = jnp.minimum(jnp.floor(owed + _ROUNDING), most)
        state = state.after_rewards(block, axis).replace(
            model=state.model.observe(block.observation, block.valid, axis),
            extra=Extra(target, jnp.maximum(warmup_left - steps, 0), owed - due),
        )

        def update(state: State, index: jax.Array) -> tuple[State, Metrics]:
            sample_key, update_key = _update_keys(key, index)
            return self.update(state, sample(index, sample_key), update_key, progress, axis)

        state, metrics = repeat(update, state, due.astype(jnp.int32), axis, most=most)
        return state, metrics | self.rate_metric(state, progress)

    def sample(self, replay: Replay, key: jax.Array, axis: Axis = None) -> Block:
        """This device's windows for one update."""
        assert self.batch and self.n_step, UNRESOLVED
        if axis is not None:
            key = jax.random.fold_in(key, jax.lax.axis_index(axis))
        before, length = (self.burn_in, self.sequence) if self.memory else (0, 1)
        windows = -(-self.batch // (length * device_count(axis)))
        return replay.sample(key, windows, length + self.n_step - 1, before)

    def sample_ahead(self, replay: Replay, key: jax.Array, block: Block) -> Block:
        """The windows that `learn` would draw, stacked, for as many updates as `block` can earn."""
        indices = jnp.arange(self._most_updates(block.valid.size))
        return jax.lax.map(lambda index: self.sample(replay, _update_keys(key, index)[0]), indices)

    def update(
        self, state: State, windows: Block, key: jax.Array, progress: Any = 0.0, axis: Axis = None
    ) -> tuple[State, Metrics]:
        """One gradient step for critics, actor and temperatures together, then for the targets."""
        assert self.n_step, UNRESOLVED
        before = self.burn_in if self.memory else 0
        learned = slice(before, len(windows.reward) - self.n_step + 1)
        rows = take(windows, slice(before, None))
        cut, later = rows.cut, take(rows, slice(1, None))
        later_policy = _policy_in(state.model, later) if self.n_step > 1 else None
        if later_policy and state.model.layout.branches:
            cut = jnp.asarray(cut).at[:-1].max(_outgrown(later_policy, later.action))
        marks, unit = (self.gamma * rows.discount, cut, self.n_step), state.reward_unit
        rewards, factor, last = n_step_rewards(rows.reward / unit, *marks)
        # Without memory, only the rows that are learned or bootstrapped from need encoding.
        at_last = before + last, jnp.arange(last.shape[1])
        seen = windows if self.memory else take(windows, learned)
        successors = (
            windows.next_observation if self.memory else take(windows.next_observation, at_last)
        )
        load = jnp.roll(windows.cut, 1, axis=0) if self.memory else None
        batch = take(windows, learned)
        weights = shares(batch.valid, axis)
        noise_key, dropout_key, later_key = jax.random.split(key, 3)

        def draw(key: jax.Array, *shape: int) -> jax.Array:
            lanes = last.shape[1] * device_count(axis)
            return own_part(draw_noise(state.model.layout, key, (*shape, lanes)), axis, len(shape))

        noise, next_noise = draw(noise_key, 2, len(last))

        def loss(model: Model) -> Loss:
            features, collections = model.training_features(
                seen.observation, seen.memory, load, dropout_key
            )
            frozen = stop_gradient(model)
            temperature = jnp.exp(frozen.params["log_temperature"])

            slow = frozen.with_params(state.extra.target)
            after = stop_gradient(next_memory(features))
            # With a shared encoder, one pass through its slow copy serves both sides.
            next_features = slow.features(successors, after, load, SIDES)
            earned = rewards
            if later_policy and self.n_step_entropy:
                on_the_way = later_policy
                if self.memory:  # the unrolled memory is fresher than the stored one
                    unrolled = take(next_features[0], slice(before, -1))
                    on_the_way = frozen.distribution(unrolled, later.mask)
                entropies = _entropy(on_the_way, draw(later_key, len(later.reward)))
                earned = earned + n_step_bonuses((temperature * entropies).sum(-1), *marks)
            if self.memory:
                features, next_features = take(features, learned), take(next_features, at_last)
            next_policy = frozen.distribution(next_features[0], windows.next_mask[at_last])
            next_q, next_entropy = _outlook(slow, next_features[1], next_policy, next_noise)
            target = earned + factor * (next_q + (temperature * next_entropy).sum(-1))
            taken = one_hot(batch.action.discrete, model.layout.branches)
            q = model.q(features[1], batch.action.continuous, taken)
            critic_loss, critic_metrics = self.critic_loss(q, target)

            policy = model.distribution(features[0], batch.mask)
            policy_q, entropy = _outlook(frozen, stop_gradient(features[1]), policy, noise)
            actor_loss, actor_metrics = self.actor_loss(policy_q, entropy, temperature)
            temperature_loss, temperature_metrics = self.temperature_loss(
                model.params["log_temperature"], stop_gradient(entropy), self.entropy_target(policy)
            )
            metrics = {
                "critic_loss": critic_loss,
                "actor_loss": actor_loss,
                "value": q.mean(0) * unit,
                "entropy": entropy.sum(-1),
            }
            continuous = bool(model.layout.dimensions)
            if continuous:
                metrics["continuous_temperature"] = temperature[0] * unit
            if model.layout.branches:
                metrics["discrete_temperature"] = temperature[continuous:].mean() * unit
            metrics |= critic_metrics | actor_metrics | temperature_metrics
            return Loss(critic_loss + actor_loss + temperature_loss, metrics, collections)

        state, metrics = self.descend(state, loss, weights, progress, axis)
        critics = state.model.side_params("critic")
        target = optax.incremental_update(critics, state.extra.target, self.tau)
        for name, value in observation_metrics(batch.observation, weights, axis).items():
            metrics[name] = value / device_count(axis)
        return state.replace(extra=state.extra._replace(target=target)), metrics

    def critic_loss(self, q: jax.Array, target: jax.Array) -> tuple[jax.Array, Metrics]:
        """Per sample, from `q` [critics, ...] and `target` [...]."""
        return 0.5 * ((q - target) ** 2).sum(0), {}

    def actor_loss(
        self, q: jax.Array, entropy: jax.Array, temperature: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """Per sample, from the policy's `q` [...] and its `entropy` [..., temperatures]."""
        return -q - (temperature * entropy).sum(-1), {}

    def temperature_loss(
        self, log_temperature: jax.Array, entropy: jax.Array, target: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """Per sample. A temperature falls while its entropy is above its target."""
        return (log_temperature * (entropy - target)).sum(-1), {}

    def entropy_target(self, policy: Hybrid) -> jax.Array:
        """[..., temperatures]. A branch's target is below the log of its legal count."""
        legal = branch_sums(policy.allowed.astype(jnp.float32), policy.layout.branches)
        continuous = jnp.full(policy.mean.shape, self.continuous_entropy)
        discrete = self.discrete_entropy * jnp.log(jnp.maximum(legal, 1))
        return _per_temperature(policy, policy.expected(continuous, discrete))

    def _most_updates(self, steps: int) -> int:
        """The most gradient steps that a block of `steps` transitions can make due."""
        assert self.updates_per_step, UNRESOLVED
        return math.ceil(self.updates_per_step * steps * (1 - 1e-9))


def _update_keys(key: jax.Array, index: jax.Array) -> jax.Array:
    return jax.random.split(jax.random.fold_in(key, index))


def _policy_in(model: Model, rows: Block) -> Hybrid:
    (features,) = model.features(rows.observation, rows.memory, sides=("actor",))
    return model.distribution(features, rows.mask)


def _outgrown(policy: Hybrid, action: Action) -> jax.Array:
    """Where [...] replay took a discrete option that the policy has since learned to avoid.

    A target stops short of those. Otherwise an option that only the early policy took is blamed
    for that policy's next mistakes, is never tried again, and learning stalls. A soft policy's
    shortfall is the value lost over the temperature, so a row let through costs little.
    """
    return (policy.shortfall(action) > 1).any(-1)


def _outlook(
    critics: Model, features: Features, policy: Hybrid, noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The policy's Q by the lower critic [...], and its entropy [..., temperatures]."""
    return expected_q(critics, features, policy, policy.sample(noise)), _entropy(policy, noise)


def _entropy(policy: Hybrid, noise: jax.Array) -> jax.Array:
    return _per_temperature(policy, policy.sampled_entropy(noise))


def _per_temperature(policy: Hybrid, parts: jax.Array) -> jax.Array:
    continuous, discrete = jnp.split(parts, [policy.layout.dimensions], axis=-1)
    if not policy.layout.dimensions:
        return discrete
    return jnp.concatenate([continuous.sum(-1, keepdims=True), discrete], axis=-1)
