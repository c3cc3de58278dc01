"""Soft actor-critic (Haarnoja et al., arXiv 1812.05905), for any mix of action kinds.

Continuous actions are sampled and discrete ones are summed over exactly. There is one temperature
for the continuous part and one for each branch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from ...networks.actor_critic import ActorCritic
from ...networks.critics import CategoricalHead, Target, ValueHead
from ...networks.distributions import Hybrid, branch_sums, one_hot
from ...utils.actions import ActionLayout
from ...utils.axes import Axis, device_count, total
from ...utils.block import Block
from ...utils.specs import EnvSpec, Tree, has_images
from ...utils.statistics import observation_metrics
from ...utils.trees import take
from ..agent import State
from ..built_in.cloning import Cloning
from ..built_in.hindsight import Hindsight
from ..descent import Loss, Metrics
from ..model import Model
from ..off_policy.agent import OffPolicyAgent
from ..off_policy.transitions import Encoded, Transitions
from ..parts import prefixed
from ..returns import n_step_bonuses
from . import defaults
from .expectation import expected_prediction
from .return_scale import MOST_UNITS, ReturnScale
from .settings import SACSettings


class AveragingState(State):
    """The state of a SAC with `average_critics`."""

    has_terminated: ArrayLike = False  # whether any episode has, so far


@dataclass(frozen=True, kw_only=True)
class SAC(SACSettings, OffPolicyAgent):
    """Soft actor-critic, for tasks in which every step counts.

    With temperature a and entropy H, the critics learn r + gamma * (Q'(s', pi) + a * H(s')), the
    actor maximises Q(s, pi) + a * H(s), and a moves H towards its target. Q is the mean of two
    critics, or the lower one once an episode has terminated. The settings are in docs/settings.md.

    Example:
        run = matinee.train(SAC(hidden=(256, 256)), "Pendulum-v1", steps=20_000)
    """

    takes_parts = True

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
            "bins": 0,
            "actor_stride": 1,
            "average_critics": False,
        }
        return cls._from_recipe(published, settings)

    @classmethod
    def large(cls, **settings: Any) -> Self:
        """The default recipe at many times its size, for scarce steps or for a GPU."""
        return cls._from_recipe(dict(defaults.LARGE), settings)

    def for_run(self, spec: EnvSpec, actions: int, time_limit: int | None) -> Self:
        ratio = defaults.updates_per_step(spec, actions)
        agent = self.with_defaults(updates_per_step=ratio, gamma=defaults.gamma(time_limit))
        # A hot policy cannot imitate, and has shown a gain only with continuous actions.
        if any(isinstance(x, Cloning) for x in self.parts) or not ActionLayout(spec).dimensions:
            return agent
        start = defaults.initial_temperature(agent.updates_per_step * actions, self.learning_rate)
        return agent.with_defaults(initial_temperature=start)

    def resolve(self, spec: EnvSpec, num_envs: int) -> Self:
        bins = 0 if self._has_own_critic_loss else defaults.BINS
        agent = self.with_defaults(bins=bins, initial_temperature=defaults.LEAST_TEMPERATURE)
        agent = agent.with_defaults(batch=64 if has_images(spec) else 128)
        # The later actions of a relabelled target were chosen for another goal.
        relabels = any(isinstance(part, Hindsight) for part in self.parts)
        agent = agent.with_defaults(n_step=1 if relabels else defaults.n_step(spec))
        if self.hidden is None:  # otherwise the critics have the user's widths too
            agent = agent.with_defaults(critic_hidden=(defaults.critic_width(spec),) * 2)
        return OffPolicyAgent.resolve(agent, spec, num_envs)

    def idle_settings(self, spec: EnvSpec) -> dict[str, str]:
        idle = super().idle_settings(spec)
        if self.bins and self._has_own_critic_loss:
            idle["bins"] = "a critic_loss of your own is for critics without bins"
        return idle

    def network(self, spec: EnvSpec) -> ActorCritic:
        network = super().network(spec).clone(q_critics=2, squash=True)
        bins = self.resolve(spec, self.default_envs).bins if self.bins is None else self.bins
        head = CategoricalHead(bins, MOST_UNITS, parent=None)
        return network.with_modules(critic_head=head) if bins else network

    def init_model(self, spec: EnvSpec, key: jax.Array) -> Model:
        model = super().init_model(spec, key)
        count = bool(model.layout.dimensions) + len(model.layout.branches)
        start = jnp.full(count, jnp.log(self.initial_temperature), jnp.float32)
        return model.with_params({"log_temperature": start})

    def init(self, spec: EnvSpec, key: jax.Array, num_envs: int) -> State:
        rewards = ReturnScale.init(self.gamma, num_envs) if self.rescale_rewards else None
        state = super().init(spec, key, num_envs).replace(rewards=rewards)
        if self.average_critics:
            return AveragingState(**vars(state), has_terminated=jnp.bool_(False))
        return state

    def observe(self, state: State, block: Block, axis: Axis) -> State:
        if isinstance(state, AveragingState):
            terminations = total((block.valid & (block.discount == 0)).sum(), axis)
            state = state.replace(has_terminated=state.has_terminated | (terminations > 0))
        return super().observe(state, block, axis)

    def update(
        self,
        state: State,
        windows: Block,
        key: jax.Array,
        progress: ArrayLike = 0.0,
        axis: Axis = None,
    ) -> tuple[State, Metrics]:
        """One gradient step for critics, actor and temperatures together, then for the targets."""
        batch, later_policy = self._batch(state, windows, axis)
        noise_key, dropout_key, later_key = jax.random.split(key, 3)
        noise, next_noise = batch.noise(state.model.layout, noise_key, 2, len(batch.weights))
        later_noise = batch.noise(state.model.layout, later_key, len(batch.later.reward))

        def loss(state: State) -> Loss:
            encoded = batch.encode(state.model, self.target_model(state), dropout_key)
            targets = self._targets(state, batch, encoded, next_noise, later_policy, later_noise)
            own = self._loss(state, batch.rows, encoded, targets, noise)
            return self.add_parts_losses(own, state, batch.rows, encoded.now, key, progress, axis)

        state, metrics = self.descend_with_parts(state, loss, batch.weights, progress, axis)
        for name, x in observation_metrics(batch.rows.observation, batch.weights, axis).items():
            metrics[name] = x / device_count(axis)
        return self.move_targets(state), metrics

    def _batch(self, state: State, windows: Block, axis: Axis) -> tuple[Transitions, Hybrid | None]:
        """The batch, and the present policy in the rows that its targets pass through."""
        windows = windows._replace(reward=windows.reward / state.reward_unit)
        if self.n_step == 1:
            return self.transitions(windows, axis), None
        model, later = state.model, take(windows, slice(self._burn_in + 1, None))
        (features,) = model.features(later.observation, later.memory, sides=("actor",))
        policy = model.distribution(features, later.mask)
        # A target ends before a discrete option that the policy has since learned to avoid.
        # Otherwise an option that only the early policy took is blamed for that policy's next
        # mistakes, and is never tried again. A soft policy's shortfall is the value lost over the
        # temperature, so a row that is let through costs little.
        is_avoided = (policy.shortfall(later.action) > 1).any(-1) if model.layout.branches else None
        return self.transitions(windows, axis, stop=is_avoided), policy

    def _targets(
        self,
        state: State,
        batch: Transitions,
        encoded: Encoded,
        noise: jax.Array,
        later_policy: Hybrid | None,
        later_noise: jax.Array,
    ) -> dict[str | None, Target]:
        """The soft return of the task, under the key None, and the plain one of each stream."""
        frozen, slow = stop_gradient(state.model), self.target_model(state)
        temperature = jnp.exp(frozen.params["log_temperature"])
        policy = frozen.distribution(encoded.successor[0], batch.next_mask)

        def successor(critics: Model) -> jax.Array:
            action, join = policy.sample(noise), _joining(state, critics)
            return expected_prediction(critics, encoded.successor[1], policy, action, join)

        reward, discount = batch.returns(self.gamma)
        if later_policy and self.n_step_entropy:
            if encoded.between:  # the unrolled memory is fresher than the stored one
                later_policy = frozen.distribution(encoded.between, batch.later.mask)
            bonuses = (temperature * _entropy(later_policy, later_noise)).sum(-1)
            reward += n_step_bonuses(bonuses, batch.discounts(self.gamma), batch.cut, self.n_step)
        bonus = (temperature * _entropy(policy, noise)).sum(-1)
        targets: dict[str | None, Target] = {None: Target(reward, discount, successor(slow), bonus)}
        for name, stream in self.streams(state).items():
            reward, discount = batch.returns(stream.gamma, name, stream.episodic)
            critics = slow.with_params(state.streams[name].statistics)
            targets[name] = Target(stream.sign * reward, discount, successor(critics), 0 * bonus)
        return targets

    def _loss(
        self,
        state: State,
        rows: Block,
        encoded: Encoded,
        targets: dict[str | None, Target],
        noise: jax.Array,
    ) -> Loss:
        model, unit, (actor, critic) = state.model, state.reward_unit, encoded.now
        temperature = jnp.exp(stop_gradient(model.params["log_temperature"]))
        taken = rows.action.continuous, one_hot(rows.action.discrete, model.layout.branches)
        few = _Stride(rows.valid.shape[1], self.actor_stride)
        policy, noise = model.distribution(*few.of((actor, rows.mask))), few.of(noise)

        def judge(critics: Model, target: Target) -> tuple[Loss, jax.Array, jax.Array]:
            """These critics' loss, their mean Q of the rows, and their Q of the policy."""
            predictions, head = critics.predict(critic, *taken), critics.network.critic_head_kind
            q = head.mean(predictions)
            if isinstance(head, ValueHead):
                loss = Loss(*self.critic_loss(q, head.mean(target.backed_up(target.successor))))
            else:
                loss = Loss(jnp.stack([head.loss(x, target) for x in predictions]).sum(0), {})
            fixed = stop_gradient((critics, few.of(critic)))
            action, join = policy.sample(noise), _joining(state, critics)
            return loss, q.mean(0), head.mean(expected_prediction(*fixed, policy, action, join))

        loss, q, policy_q = judge(model, targets[None])
        metrics = {"critic_loss": loss.value, "value": q * unit}
        for name, stream in self.streams(state).items():
            own, q, own_q = judge(model.with_params(state.streams[name].params), targets[name])
            policy_q += stream.scale * own_q / unit
            figures = {"critic_loss": own.value, "value": stream.sign * q}
            figures["reward"] = rows.streams[name]
            loss = loss.plus(Loss(own.value, prefixed(name, figures)))

        entropy = _entropy(policy, noise)
        actor_loss = Loss(*self.actor_loss(policy_q, entropy, temperature))
        temperature_loss = self.temperature_loss(
            model.params["log_temperature"], stop_gradient(entropy), self.entropy_target(policy)
        )
        actor_loss, temperature_loss = few.for_all((actor_loss, temperature_loss))
        metrics |= {"actor_loss": actor_loss.value, "entropy": few.for_all(entropy.sum(-1))}
        if continuous := bool(model.layout.dimensions):
            metrics["continuous_temperature"] = temperature[0] * unit
        if model.layout.branches:
            metrics["discrete_temperature"] = temperature[continuous:].mean() * unit
        loss = Loss(loss.value, metrics | loss.metrics, encoded.collections)
        return loss.plus(actor_loss).plus(Loss(*temperature_loss))

    def critic_loss(self, q: jax.Array, target: jax.Array) -> tuple[jax.Array, Metrics]:
        """Per sample, from `q` [critics, ...] and `target` [...]. Another head has its own loss."""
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

    @property
    def _has_own_critic_loss(self) -> bool:
        return type(self).critic_loss is not SAC.critic_loss


class _Stride(NamedTuple):
    """Every nth of a batch's windows. It saves as much as a delayed actor, without a branch."""

    windows: int
    stride: int

    def of(self, values: Tree) -> Tree:
        return jax.tree.map(lambda x: x[:, :: self.stride], values)

    def for_all(self, values: Tree) -> Tree:
        """Their figures [S, few] as [S, B] of the same mean. Single numbers stay as they are."""

        def spread(x: jax.Array) -> jax.Array:
            if self.stride == 1 or not jnp.ndim(x):
                return x
            is_theirs = np.arange(self.windows) % self.stride == 0
            return x.repeat(self.stride, 1)[:, : self.windows] * np.float32(
                is_theirs / is_theirs.mean()
            )

        return jax.tree.map(spread, values)


def _joining(state: State, critics: Model) -> Callable[[jax.Array], jax.Array]:
    """From all critics' predictions [critics, ..., N] to the one [..., N] that counts.

    The lowest keeps a policy from risking a termination on one critic's mistake. Where none ever
    comes, it only slows learning.
    """
    lowest = critics.network.critic_head_kind.lowest
    if not isinstance(state, AveragingState):
        return lowest
    return lambda x: jnp.where(state.has_terminated, lowest(x), x.mean(0))


def _entropy(policy: Hybrid, noise: jax.Array) -> jax.Array:
    return _per_temperature(policy, policy.sampled_entropy(noise))


def _per_temperature(policy: Hybrid, parts: jax.Array) -> jax.Array:
    continuous, discrete = jnp.split(parts, [policy.layout.dimensions], axis=-1)
    if not policy.layout.dimensions:
        return discrete
    return jnp.concatenate([continuous.sum(-1, keepdims=True), discrete], axis=-1)
