"""Proximal policy optimisation (Schulman et al., arXiv 1707.06347)."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from ...networks.actor_critic import SIDES, ActorCritic, next_memory
from ...utils.actions import Action
from ...utils.axes import Axis, moments, shares, total
from ...utils.block import Block
from ...utils.errors import MatineeError
from ...utils.specs import EnvSpec, Tree, has_images
from ...utils.statistics import RunningStatistics, observation_metrics
from ...utils.trees import merge_axes, take
from ..agent import Agent, Loss, Metrics, State, repeat
from ..minibatches import as_sequences, deal
from ..model import Model
from ..returns import generalized_advantages
from .settings import PPOSettings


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


@dataclass(frozen=True, kw_only=True)
class PPO(PPOSettings, Agent):
    @classmethod
    def classic(cls, **settings: Any) -> Self:
        """The published algorithm, with the paper's settings for continuous control."""
        published: dict[str, Any] = {
            "learning_rate": 3e-4,
            "schedule": "constant",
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
            "normalize_observations": False,
            "normalize_returns": False,
        }
        return cls(**published | settings)

    def default_envs(self, wide: bool) -> int:
        return 256 if wide else 16

    def resolve(self, spec: EnvSpec, num_envs: int) -> Self:
        # An argument learns only from the steps that choose it. On too few of those it lags, and
        # its option is dropped before it has had a chance.
        steps, minibatches = (8192, 16) if spec.arguments else (2048, 8)
        rollout = self.rollout or max(steps // num_envs, 32)
        items = num_envs * -(-rollout // self._length)
        agent = self.with_defaults(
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
        return agent

    def batch_size(self, num_envs: int) -> int:
        return super().batch_size(num_envs) // (self.minibatches or 1)

    def network(self, spec: EnvSpec) -> ActorCritic:
        network = super().network(spec)
        return network.clone(initial_std=self.initial_std, action_scale=self.action_scale)

    def init_model(self, spec: EnvSpec, key: jax.Array) -> Model:
        return replace(super().init_model(spec, key), returns=RunningStatistics.init(0.0))

    def act(
        self, state: State, observation: Tree, mask: jax.Array, memory: jax.Array, noise: jax.Array
    ) -> tuple[Action, Tree, jax.Array]:
        model = state.model
        # A small critic is cheaper in one pass over the whole rollout than at every step.
        with_critic = self.memory or has_images(model.spec)
        features = model.features(observation, memory, sides=SIDES if with_critic else ("actor",))
        distribution = model.distribution(features[0], mask)
        action = distribution.sample(noise)
        extras = {"log_prob": self._ratio_terms(distribution.log_prob(action))}
        if with_critic:
            extras["value"] = model.value(features[1])
        return action, extras, next_memory(features)

    def learn(
        self, state: State, block: Block, key: jax.Array, progress: Any = 0.0, axis: Axis = None
    ) -> tuple[State, Metrics]:
        returns = state.model.returns
        assert returns and self.epochs and self.minibatches, (
            "Call agent.resolve(spec, num_envs) first."
        )
        weight = shares(block.valid, axis)
        value, next_value = returns.denormalize(jnp.stack(_values(state.model, block)))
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

        rows = Batch(
            observation=block.observation,
            mask=block.mask,
            memory=block.memory,
            load=jnp.roll(block.cut, 1, axis=0),
            action=block.action,
            log_prob=block.extras["log_prob"],
            advantage=advantage,
            target=returns.normalize(target),
            weight=weight * self.minibatches,
        )
        sequences = as_sequences(rows, min(self._length, len(weight)), self.minibatches)
        deal_key, dropout_key = jax.random.split(key)
        indices = deal(deal_key, len(sequences.weight), self.epochs, self.minibatches, axis)

        def update(state: State, index: jax.Array) -> tuple[State, Metrics]:
            batch = take(sequences, indices[index])
            batch = jax.tree.map(lambda x: x.swapaxes(0, 1) if self.memory else x[:, 0], batch)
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
        metrics["value"] = total((weight * value).sum(), axis)
        # Last, so that the update normalised exactly as the rollout did.
        model = state.model.observe(block.observation, block.valid, axis)
        return state.replace(model=replace(model, returns=returns)), metrics

    def loss(self, model: Model, batch: Batch, key: jax.Array, progress: Any) -> Loss:
        load = batch.load if self.memory else None
        (actor, critic), collections = model.training_features(
            batch.observation, batch.memory, load, key
        )
        distribution = model.distribution(actor, batch.mask)
        log_ratio = self._ratio_terms(distribution.log_prob(batch.action)) - batch.log_prob
        entropy = distribution.entropy()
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

    @property
    def _length(self) -> int:
        return self.sequence if self.memory else 1

    def _ratio_terms(self, log_prob: jax.Array) -> jax.Array:
        return log_prob if self.per_dimension else log_prob.sum(-1, keepdims=True)


def _towards(start: Any, end: Any, progress: Any) -> Any:
    return start if end is None else start + (end - start) * progress


def _values(model: Model, block: Block) -> tuple[jax.Array, jax.Array]:
    """The critic's values [T, L] of each row's observation and of its true successor."""

    def critic(observation: Tree, memory: jax.Array) -> jax.Array:
        return model.value(model.features(observation, memory, sides=("critic",))[0])

    value = block.extras.get("value")
    value = critic(block.observation, block.memory) if value is None else value
    # Most successors are the next row. The few others are looked up a handful at a time.
    needed = (block.cut.at[-1].set(True) & block.valid & (block.discount > 0)).ravel()
    handful = max(value.shape[1], min(value.size, 16))
    (places,) = jnp.nonzero(needed, size=value.size + handful, fill_value=value.size)
    rows = merge_axes((block.observation, block.memory, block.next_observation))

    def look_up(index: jax.Array, next_value: jax.Array) -> jax.Array:
        chosen = jax.lax.dynamic_slice_in_dim(places, index * handful, handful)
        observation, memory, successor = take(rows, chosen)
        if memory.size:
            memory = next_memory(model.features(observation, memory))
        return next_value.at[chosen].set(critic(successor, memory), mode="drop")

    following = jnp.roll(value, -1, axis=0).ravel()
    next_value = jax.lax.fori_loop(0, -(-needed.sum() // handful), look_up, following)
    return value, next_value.reshape(value.shape)
