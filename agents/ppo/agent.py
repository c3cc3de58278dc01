"""Proximal policy optimisation (Schulman et al., arXiv 1707.06347)."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from ...networks.actor_critic import SIDES, ActorCritic, Features, next_memory
from ...networks.heads import LOG_STD_RANGE, widen
from ...utils.actions import Action
from ...utils.axes import Axis, moments, shares, total
from ...utils.backend import on_accelerator
from ...utils.block import Block
from ...utils.errors import MatineeError
from ...utils.joining import Joining
from ...utils.specs import EnvSpec, Tree, has_images
from ...utils.statistics import RunningStatistics, observation_metrics
from ...utils.trees import merge_axes, take
from ..agent import UNRESOLVED, Agent, Loss, Metrics, State, repeat
from ..minibatches import as_sequences, deal, picker
from ..model import Model
from ..returns import generalized_advantages
from ..reward_scale import RewardScale
from . import defaults
from .settings import PPOSettings
from .std_search import StdSearch


class Batch(NamedTuple):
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


class SearchingState(State):
    """The state of a PPO that has continuous actions and `search_std`."""

    search: StdSearch | None = None


@dataclass(frozen=True, kw_only=True)
class PPO(PPOSettings, Agent):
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
            "normalize_observations": False,
            "normalize_returns": False,
            "rescale_rewards": False,
        }
        return cls._from_recipe(published, settings)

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
        if agent.minibatches and agent.minibatches > items:
            raise MatineeError(
                f"The setting minibatches cannot be {agent.minibatches}: {num_envs} environments "
                f"and a rollout of {rollout} give only {items} samples or sequences."
            )
        return Agent.resolve(agent, spec, num_envs)

    def idle_settings(self, spec: EnvSpec) -> dict[str, str]:
        idle = super().idle_settings(spec)
        if self.rollout and self.rollout < self._length:
            idle["sequence"] = f"a sequence ends with the rollout, which has {self.rollout} steps"
        least, most = map(math.exp, LOG_STD_RANGE)
        if self.initial_std and not least <= self.initial_std <= most:
            idle["initial_std"] = f"a deviation is kept between {least:.3g} and {most:.2f}"
        return idle

    def batch_size(self, num_envs: int) -> int:
        return super().batch_size(num_envs) // (self.minibatches or 1)

    def network(self, spec: EnvSpec) -> ActorCritic:
        head = {name: getattr(self, name) for name in ("squash", "initial_std", "action_scale")}
        return super().network(spec).clone(**head)

    def init_model(self, spec: EnvSpec, key: jax.Array) -> Model:
        returns = RunningStatistics.init(0.0, rescale=False)  # they are in the reward's unit
        return replace(super().init_model(spec, key), returns=returns)

    def init(self, spec: EnvSpec, key: jax.Array, num_envs: int) -> State:
        rewards = RewardScale.init() if self.rescale_rewards else None
        state = super().init(spec, key, num_envs).replace(rewards=rewards)
        if self.search_std and state.model.layout.dimensions:
            return SearchingState(**vars(state), search=StdSearch.init())
        return state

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
        if isinstance(state, SearchingState) and state.search:
            extras["halvings"] = jnp.broadcast_to(state.search.halvings, len(noise))
        if with_critic:
            extras["value"] = _expected_return(model, features[1]) * state.reward_unit
            if state.rewards:
                extras["has_unit"] = jnp.broadcast_to(state.rewards.seen > 0, len(noise))
        return action, extras, next_memory(features)

    def learn(
        self, state: State, block: Block, key: jax.Array, progress: Any = 0.0, axis: Axis = None
    ) -> tuple[State, Metrics]:
        state, block = self._in_reward_unit(state, block, axis)
        returns = state.model.returns
        assert returns and self.epochs and self.minibatches, UNRESOLVED
        assert self.gae_lambda is not None, UNRESOLVED
        weight = shares(block.valid, axis)
        value, next_value = _values(state.model, block)
        discount = self.gamma * block.discount
        advantage = generalized_advantages(
            block.reward, discount, block.cut, block.valid, value, next_value, self.gae_lambda
        )
        target = value + advantage
        if self.normalize_returns:
            returns = returns.update(target, block.valid, axis)
        if self.normalize_advantages:
            mean, variance = moments(advantage, weight, axis)
            advantage = (advantage - mean) * jax.lax.rsqrt(variance + 1e-16)

        joining = Joining(block.observation, 2)
        rows = Batch(
            observation=joining.join(block.observation),
            mask=block.mask,
            memory=block.memory,
            load=jnp.roll(block.cut, 1, axis=0),
            action=Action(
                block.extras.get("drawn", block.action.continuous), block.action.discrete
            ),
            log_prob=block.extras["log_prob"],
            advantage=advantage,
            target=returns.normalize(target),
            weight=weight * self.minibatches,
            noise=block.extras.get("noise"),
        )
        sequences = as_sequences(rows, min(self._length, len(weight)), self.minibatches)
        deal_key, dropout_key = jax.random.split(key)
        indices = deal(deal_key, len(sequences.weight), self.epochs, self.minibatches, axis)
        pick = picker(sequences)

        def update(state: State, index: jax.Array) -> tuple[State, Metrics]:
            batch = pick(indices[index])
            batch = jax.tree.map(lambda x: x.swapaxes(0, 1) if self.memory else x[:, 0], batch)
            batch = batch._replace(observation=joining.split(batch.observation))
            key = jax.random.fold_in(dropout_key, index)
            return self.descend(
                state, lambda m: self.loss(m, batch, key, progress), batch.weight, progress, axis
            )

        def drifted(metrics: Metrics) -> jax.Array:
            return total(metrics["kl"], axis) > self.target_kl

        state, metrics = repeat(
            update, state, len(indices), axis, None if self.target_kl is None else drifted
        )
        metrics |= observation_metrics(block.observation, weight, axis)
        metrics |= self.rate_metric(state, progress)
        metrics["value"] = total((weight * value).sum(), axis) * state.reward_unit
        # Last, so that the update normalised exactly as the rollout did.
        model = state.model.observe(block.observation, block.valid, axis)
        if isinstance(state, SearchingState) and state.search:
            search, log_factor = state.search.after(block, axis)
            head = widen(model.params["actor_head"], model.layout, log_factor)
            state, model = state.replace(search=search), model.with_params({"actor_head": head})
        return state.replace(model=replace(model, returns=returns)), metrics

    def loss(self, model: Model, batch: Batch, key: jax.Array, progress: Any) -> Loss:
        load = batch.load if self.memory else None
        (actor, critic), collections = model.training_features(
            batch.observation, batch.memory, load, key
        )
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
        value_loss, value_metrics = self.value_loss(model.value(critic), batch.target)
        entropy_loss, entropy_metrics = self.entropy_loss(entropy.sum(-1), progress)
        metrics = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy.sum(-1),
            "kl": (jnp.expm1(log_ratio) - log_ratio).sum(-1),
        }
        return Loss(
            policy_loss + self.value_weight * value_loss + entropy_loss,
            metrics | policy_metrics | value_metrics | entropy_metrics,
            collections,
        )

    def policy_loss(
        self, log_ratio: jax.Array, advantage: jax.Array, progress: Any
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

    def entropy_loss(self, entropy: jax.Array, progress: Any) -> tuple[jax.Array, Metrics]:
        """Per sample."""
        weight = _towards(self.entropy, self.final_entropy, progress)
        return -weight * entropy, {"entropy_weight": weight}

    def _in_reward_unit(self, state: State, block: Block, axis: Axis) -> tuple[State, Block]:
        """Take the block into the rewards' scale, and convert all that was in another unit."""
        before, returns = state.rewards, state.model.returns
        if not before:
            return state, block
        state = state.after_rewards(block, axis)
        unit, extras = state.reward_unit, dict(block.extras)
        # Until the first reward, values are the noise of an untrained critic, and have no unit.
        if "value" in extras:
            extras["value"] = extras["value"] / jnp.where(extras.get("has_unit", True), unit, 1)
        if returns and self.normalize_returns:
            ratio = jnp.where(before.seen > 0, before.unit / unit, 1)
            returns = replace(
                returns, mean=returns.mean * ratio, variance=returns.variance * ratio**2
            )
        state = state.replace(model=replace(state.model, returns=returns))
        return state, block._replace(reward=block.reward / unit, extras=extras)

    @property
    def _length(self) -> int:
        return self.sequence if self.memory else 1

    def _ratio_terms(self, log_prob: jax.Array) -> jax.Array:
        return log_prob if self.per_dimension else log_prob.sum(-1, keepdims=True)


def _towards(start: Any, end: Any, progress: Any) -> Any:
    return start if end is None else start + (end - start) * progress


def _expected_return(model: Model, features: Features) -> jax.Array:
    """The critic's value no longer standardised, so that later statistics do not change it."""
    assert model.returns
    return model.returns.denormalize(model.value(features))


def _values(model: Model, block: Block) -> tuple[jax.Array, jax.Array]:
    """The critic's values [T, L] of each row's observation and of its true successor."""

    def critic(observation: Tree, memory: jax.Array) -> jax.Array:
        return _expected_return(model, model.features(observation, memory, sides=("critic",))[0])

    def of_successors(observation: Tree, memory: jax.Array, successor: Tree) -> jax.Array:
        if memory.size:
            memory = next_memory(model.features(observation, memory))
        return critic(successor, memory)

    value = block.extras.get("value")
    value = critic(block.observation, block.memory) if value is None else value
    rows = block.observation, block.memory, block.next_observation
    if on_accelerator() and not has_images(model.spec):
        return value, of_successors(*rows)

    # Most successors are the next row. The few others are looked up a handful at a time.
    needed = (block.cut.at[-1].set(True) & block.valid & (block.discount > 0)).ravel()
    handful = max(value.shape[1], min(value.size, 16))
    turns = -(-value.size // handful)
    (places,) = jnp.nonzero(needed, size=turns * handful, fill_value=value.size)
    joining = Joining(block.observation, 2)
    joined = merge_axes((joining.join(rows[0]), block.memory, joining.join(rows[2])))

    def look_up(chosen: jax.Array, next_value: jax.Array) -> jax.Array:
        observation, memory, successor = take(joined, chosen)
        found = of_successors(joining.split(observation), memory, joining.split(successor))
        return next_value.at[chosen].set(found, mode="drop")

    def turn(next_value: jax.Array, chosen: jax.Array) -> tuple[jax.Array, None]:
        fill = functools.partial(look_up, chosen)
        return jax.lax.cond(chosen[0] < value.size, fill, lambda same: same, next_value), None

    following = jnp.roll(value, -1, axis=0).ravel()
    next_value, _ = jax.lax.scan(turn, following, places.reshape(turns, handful))
    return value, next_value.reshape(value.shape)
