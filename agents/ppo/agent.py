"""Proximal policy optimisation (Schulman et al., arXiv 1707.06347)."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ...networks.actor_critic import SIDES, ActorCritic, Features, next_memory
from ...networks.critics import Target, ValueHead
from ...networks.heads import LOG_STD_RANGE, widen
from ...utils.actions import Action
from ...utils.axes import Axis, moments, shares, total
from ...utils.block import Block
from ...utils.errors import MatineeError
from ...utils.specs import EnvSpec, Tree, has_images
from ...utils.statistics import RunningStatistics, observation_metrics
from ..agent import Agent, State
from ..descent import Loss, Metrics, repeat
from ..model import Model
from ..parts import prefixed
from ..returns import generalized_advantages
from ..reward_scale import RewardScale
from . import defaults
from .group import init_group_critic, learn_in_groups
from .minibatch import Minibatch, dealer
from .settings import PPOSettings
from .std_search import StdSearch
from .steering import steered
from .values import Estimate, block_values, expected_return, in_reward_unit, stream_model


class PPOState(State):
    search: StdSearch | None = None  # with continuous actions and `search_std`
    rate_share: jax.Array | None = None  # of the scheduled learning rate, with `steer_kl`


@dataclass(frozen=True, kw_only=True)
class PPO(PPOSettings, Agent):
    """Proximal policy optimisation, for fast simulators and many environments.

    With the probability ratio p and the generalised advantage A, it maximises
    min(p * A, clip(p, 1 - clip, 1 + clip) * A), while a critic learns the returns. The settings are
    in docs/settings.md.

    Example:
        run = matinee.train(PPO(hidden=(128, 128)), "CartPole-v1", steps=100_000)
    """

    takes_parts = True

    @classmethod
    def classic(cls, **settings: Any) -> Self:
        """The published algorithm, with the paper's settings for continuous control."""
        published: dict[str, Any] = {
            "learning_rate": 3e-4,
            "schedule": "constant",
            "preferred_envs": 1,
            "rollout": 2048,
            "epochs": 10,
            "minibatches": 32,
            "gamma": 0.99,
            "gae_lambda": 0.95,
            "clip": 0.2,
            "entropy": 0.0,
            "hidden": (64, 64),
            "activation": "tanh",
            "layer_norm": "none",
            "initial_std": 1.0,
            "search_std": False,
            "steer_kl": None,
            "normalize_observations": False,
            "normalize_returns": False,
            "rescale_rewards": False,
        }
        return cls._from_recipe(published, settings)

    @property
    def needs_groups(self) -> bool:
        return self.group_critic

    def for_accelerator(
        self, spec: EnvSpec, steps: int, num_envs: int | None, most_envs: int
    ) -> tuple[Self, int]:
        phase, rollout, sizes = defaults.accelerator_sizes(spec, steps, most_envs)
        rollout = max(rollout, self._length)
        envs = max(phase // (self.rollout or rollout), self.default_envs)
        num_envs = num_envs or self.preferred_envs or min(envs, most_envs)
        rollout = self.rollout or max(phase // num_envs, rollout)
        if num_envs * rollout < defaults.least_phase(spec)[0]:
            sizes = {}  # the user's rollouts are too small for these settings
        return self.with_defaults(rollout=rollout, **sizes), num_envs

    def resolve(self, spec: EnvSpec, num_envs: int) -> Self:
        steps, minibatches = defaults.least_phase(spec)
        rollout = self.rollout or max(steps // num_envs, defaults.SHORTEST_ROLLOUT, self._length)
        items = num_envs * -(-rollout // self._length)
        agent = self.with_defaults(
            **defaults.SHORT_RUN,
            rollout=rollout,
            minibatches=min(minibatches, items),
            epochs=4 if has_images(spec) else 8,
            # An encoder's features grow as it learns, and would saturate the layers after it.
            layer_norm="both" if has_images(spec) else "none",
        )
        if agent.minibatches > items:
            raise MatineeError(
                f"The setting minibatches cannot be {agent.minibatches}: {num_envs} environments "
                f"and a rollout of {rollout} give only {items} samples or sequences."
            )
        return Agent.resolve(agent, spec, num_envs)

    def idle_settings(self, spec: EnvSpec) -> dict[str, str]:
        idle = super().idle_settings(spec)
        if self.rollout and self.rollout < self._length:
            idle["sequence"] = f"a sequence ends with the rollout, which has {self.rollout} steps"
        if self.steer_kl and not self._steers:
            idle["steer_kl"] = "an optimizer or a schedule of your own sets the rate alone"
        least, most = map(math.exp, LOG_STD_RANGE)
        if self.initial_std and not least <= self.initial_std <= most:
            idle["initial_std"] = f"a deviation is kept between {least:.3g} and {most:.2f}"
        return idle

    def batch_size(self, num_envs: int) -> int:
        return super().batch_size(num_envs) // self.minibatches

    def network(self, spec: EnvSpec) -> ActorCritic:
        chosen = self.resolve(spec, self.default_envs) if self.initial_std is None else self
        head = {name: getattr(chosen, name) for name in ("squash", "initial_std", "action_scale")}
        return super().network(spec).clone(**head)

    def init_model(self, spec: EnvSpec, key: jax.Array) -> Model:
        returns = RunningStatistics.init(0.0, rescale=False)  # they are in the reward's unit
        return replace(super().init_model(spec, key), returns=returns)

    def init(self, spec: EnvSpec, key: jax.Array, num_envs: int) -> State:
        rewards = RewardScale.init() if self.rescale_rewards else None
        state = super().init(spec, key, num_envs)
        returns = RunningStatistics.init(0.0)
        streams = {name: own._replace(statistics=returns) for name, own in state.streams.items()}
        state = state.replace(rewards=rewards, streams=streams)
        if self.group_critic:
            state = state.replace(group=init_group_critic(self, state.model, key))
        has_own_head = state.model.network.modules.actor_head is not None
        searches = self.search_std and state.model.layout.dimensions and not has_own_head
        return PPOState(
            **vars(state),
            search=StdSearch.init() if searches else None,
            rate_share=jnp.float32(1) if self._steers else None,
        )

    def act(
        self, state: State, observation: Tree, mask: jax.Array, memory: jax.Array, noise: jax.Array
    ) -> tuple[Action, Tree, jax.Array]:
        model = state.model
        # A small critic is cheaper in one pass over the whole rollout than at every step.
        with_critic = self.memory or has_images(model.spec)
        features = model.features(observation, memory, sides=SIDES if with_critic else ("actor",))
        distribution = model.distribution(features[0], mask)
        action = distribution.sample(noise)
        # A squashed action is learned from as it was before tanh, whose slope cancels in the ratio.
        gaussian = distribution.unsquashed()
        drawn = gaussian.sample(noise)
        extras = {"log_prob": self._ratio_terms(gaussian.log_prob(drawn))}
        if self.squash:
            extras |= {"drawn": drawn.continuous, "noise": noise}
        if isinstance(state, PPOState) and state.search:
            extras["halvings"] = jnp.broadcast_to(state.search.halvings, len(noise))
        if with_critic:
            extras["value"] = expected_return(model, features[1]) * state.reward_unit
            if isinstance(state.rewards, RewardScale):
                extras["has_unit"] = jnp.broadcast_to(state.rewards.seen > 0, len(noise))
        return action, extras, next_memory(features)

    def learn(
        self,
        state: State,
        block: Block,
        key: jax.Array,
        progress: ArrayLike = 0.0,
        axis: Axis = None,
    ) -> tuple[State, Metrics]:
        block, groups = block._replace(groups=None), block.groups
        state, of_parts = self.learn_parts(state, block, key, axis)
        state, block = in_reward_unit(state, block, self.normalize_returns, axis)
        rows = self.transform(state, block, key, axis)
        rows = rows._replace(reward=rows.reward / state.reward_unit)
        weight = shares(rows.valid, axis)

        # Advantages and targets: the task's, and then those of each stream.
        stored = rows.extras.get("value") if rows.observation is block.observation else None
        task = self._estimate(state.model, rows, rows.reward, self.gamma, axis, stored)
        advantage, targets = task.advantage, {}
        if self.group_critic:
            rate = self._rate(state, progress)
            state, advantage, of_groups = learn_in_groups(
                self, state, rows, groups, key, rate, axis
            )
            of_parts |= of_groups
        figures = {"value": task.value * state.reward_unit}
        returns_variance = moments(task.value + task.advantage, weight, axis)[1]
        unexplained = moments(task.advantage, weight, axis)[1] / jnp.maximum(
            returns_variance, 1e-30
        )
        for name, stream in self.streams(state).items():
            reward, marked = stream.sign * rows.streams[name], stream.marked(rows)
            own = self._estimate(stream_model(state, name), marked, reward, stream.gamma, axis)
            advantage += stream.scale * own.advantage / state.reward_unit
            targets[name] = own.target
            critics = state.streams[name]._replace(statistics=own.returns)
            state = state.replace(streams=state.streams | {name: critics})
            figures |= prefixed(
                name, {"value": stream.sign * own.value, "reward": rows.streams[name]}
            )
        if self.normalize_advantages:
            mean, variance = moments(advantage, weight, axis)
            advantage = (advantage - mean) * jax.lax.rsqrt(variance + 1e-16)

        samples = Minibatch.of_rollout(
            rows, advantage, task.target, weight * self.minibatches, stream_targets=targets
        )
        if any(part.has_loss for part in self.parts):
            samples = samples._replace(rows=rows._replace(observation=None))
        deal_key, loss_key = jax.random.split(key)
        length = self.sequence if self.memory else None
        minibatch = dealer(samples, deal_key, self.epochs, self.minibatches, length, axis)

        def update(carry: tuple, index: jax.Array) -> tuple[tuple, Metrics]:
            state, first_kl = carry
            batch, key = minibatch(index), jax.random.fold_in(loss_key, index)
            loss = functools.partial(self._whole_loss, batch, key, progress, axis)
            state, metrics = self.descend_with_parts(state, loss, batch.weight, progress, axis)
            return (state, jnp.where(index == 0, metrics.get("kl", 0), first_kl)), metrics

        def drifted(metrics: Metrics) -> jax.Array:
            return total(metrics["kl"], axis) > self.target_kl

        stop = None if self.target_kl is None else drifted
        count = self.epochs * self.minibatches
        (state, first_kl), metrics = repeat(update, (state, jnp.float32(0)), count, axis, stop)
        metrics |= {name: total((weight * x).sum(), axis) for name, x in figures.items()}
        metrics |= observation_metrics(block.observation, shares(block.valid, axis), axis)
        metrics["explained_variance"] = jnp.where(returns_variance > 0, 1 - unexplained, 0)
        metrics |= of_parts | self.rate_metric(state, progress)
        # Last, so that the update normalised exactly as the rollout did.
        model = state.model.observe(block.observation, block.valid, axis)
        if isinstance(state, PPOState) and state.rate_share is not None and self.steer_kl:
            # No rate lessens what is there before the first step, as with dropout or old rows.
            moved = metrics.get("kl", 0) - total(first_kl, axis)
            state = state.replace(rate_share=steered(state.rate_share, moved, self.steer_kl))
        if isinstance(state, PPOState) and state.search:
            search, log_factor = state.search.after(block, axis)
            head = widen(model.params["actor_head"], model.layout, log_factor)
            state, model = state.replace(search=search), model.with_params({"actor_head": head})
        state = state.replace(model=replace(model, returns=task.returns))
        state, refined = self.refine_model(state, block, key, progress, axis)
        return state, metrics | refined

    def loss(self, model: Model, batch: Minibatch, key: jax.Array, progress: ArrayLike) -> Loss:
        """Per sample: `policy_loss`, `value_loss` and `entropy_loss` together."""
        features, collections = batch.features or self._encode(model, batch, key)
        actor, critic = features
        distribution = model.distribution(actor, batch.mask)
        log_prob = distribution.unsquashed().log_prob(batch.action)
        # The ratio of a padding row can overflow, and infinity times its weight of 0 is NaN.
        log_ratio = self._ratio_terms(log_prob) - batch.log_prob
        log_ratio = jnp.where(batch.weight[..., None] > 0, log_ratio, 0)
        # The entropy after tanh has no closed form.
        noise = batch.noise
        entropy = distribution.entropy() if noise is None else distribution.sampled_entropy(noise)
        if self.per_dimension and (dimensions := model.layout.dimensions):
            entropy = entropy.at[..., :dimensions].divide(dimensions)

        policy_loss, policy_metrics = self.policy_loss(log_ratio, batch.advantage, progress)
        value_loss, value_metrics = self._critic_loss(model, critic, batch.target)
        entropy_loss, entropy_metrics = self.entropy_loss(entropy.sum(-1), progress)
        metrics = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy.sum(-1),
            "kl": (jnp.expm1(log_ratio) - log_ratio).sum(-1),
        }
        if model.layout.dimensions:
            metrics["std"] = jnp.exp(distribution.log_std).mean(-1)
        return Loss(
            policy_loss + self.value_weight * value_loss + entropy_loss,
            metrics | policy_metrics | value_metrics | entropy_metrics,
            collections,
        )

    def policy_loss(
        self, log_ratio: jax.Array, advantage: jax.Array, progress: ArrayLike
    ) -> tuple[jax.Array, Metrics]:
        """Per sample, from `log_ratio` [..., ratios] and `advantage` [...]."""
        clip = _towards(self.clip, self.final_clip, progress)
        ratio, advantage = jnp.exp(log_ratio), advantage[..., None]
        bound = 1 + clip * jnp.sign(advantage)
        gain = advantage * jnp.where(advantage * (ratio - bound) > 0, bound, ratio)
        return -gain.mean(-1), {"clip": clip, "clip_fraction": (jnp.abs(ratio - 1) > clip).mean(-1)}

    def value_loss(self, value: jax.Array, target: jax.Array) -> tuple[jax.Array, Metrics]:
        """Per sample."""
        return (value - target) ** 2, {}

    def entropy_loss(self, entropy: jax.Array, progress: ArrayLike) -> tuple[jax.Array, Metrics]:
        """Per sample."""
        weight = _towards(self.entropy, self.final_entropy, progress)
        return -weight * entropy, {"entropy_weight": weight}

    def _estimate(
        self,
        model: Model,
        rows: Block,
        reward: jax.Array,
        gamma: ArrayLike,
        axis: Axis,
        stored: jax.Array | None = None,
    ) -> Estimate:
        value, next_value = block_values(model, rows, stored)
        marks = gamma * rows.discount, rows.cut, rows.valid
        advantage = generalized_advantages(reward, *marks, value, next_value, self.gae_lambda)
        returns: Any = model.returns
        if self.normalize_returns:
            returns = returns.update(value + advantage, rows.valid, axis)
        return Estimate(value, advantage, returns.normalize(value + advantage), returns)

    def _whole_loss(
        self, batch: Minibatch, key: jax.Array, progress: ArrayLike, axis: Axis, state: State
    ) -> Loss:
        """`loss`, with the terms of the streams' critics and of the parts."""
        if not self.parts:
            return self.loss(state.model, batch, key, progress)
        features, collections = self._encode(state.model, batch, key)
        loss = self.loss(
            state.model, batch._replace(features=(features, collections)), key, progress
        )
        for name, target in batch.stream_targets.items():
            own = self._critic_loss(stream_model(state, name), features[1], target)[0]
            loss = loss.plus(Loss(self.value_weight * own, prefixed(name, {"value_loss": own})))
        if batch.rows is None:
            return loss
        rows = batch.rows._replace(observation=batch.observation)
        return self.add_parts_losses(loss, state, rows, features, key, progress, axis)

    def _encode(self, model: Model, batch: Minibatch, key: jax.Array) -> tuple[Any, Tree]:
        load = batch.load if self.memory else None
        return model.training_features(batch.observation, batch.memory, load, key)

    def _critic_loss(
        self, model: Model, features: Features, target: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        head, (prediction,) = model.network.critic_head_kind, model.predict(features)
        if isinstance(head, ValueHead):
            return self.value_loss(head.mean(prediction), target)
        nothing = jnp.zeros_like(target)
        return head.loss(
            prediction, Target(target, nothing, jnp.zeros_like(prediction), nothing)
        ), {}

    def _rate(self, state: State, progress: ArrayLike) -> Any:
        rate, share = super()._rate(state, progress), getattr(state, "rate_share", None)
        return rate if share is None else rate * share

    @property
    def _steers(self) -> bool:
        return bool(self.steer_kl) and self.optimizer is None and not callable(self.learning_rate)

    @property
    def _length(self) -> int:
        return self.sequence if self.memory else 1

    def _ratio_terms(self, log_prob: jax.Array) -> jax.Array:
        return log_prob if self.per_dimension else log_prob.sum(-1, keepdims=True)


def _towards(start: Any, end: Any, progress: ArrayLike) -> Any:
    return start if end is None else start + (end - start) * progress
