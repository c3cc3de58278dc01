"""PPO's group critic: advantages against a counterfactual baseline, and the critic's own update."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ...networks.distributions import effective
from ...networks.group import GroupCritic
from ...networks.observation import ObservationEncoder
from ...utils.actions import Action
from ...utils.axes import Axis, shares, total
from ...utils.block import Block, Groups, Members
from ...utils.errors import MatineeError
from ...utils.specs import Tree
from ...utils.statistics import RunningStatistics
from ...utils.trees import merge_axes, take
from ..descent import Loss, Metrics, Weights, mean_gradients, repeat
from ..minibatches import as_sequences, deal
from ..model import Model
from ..optimizer import make_optimizer
from ..parts import prefixed
from ..returns import generalized_advantages
from ..state import State
from .settings import PPOSettings

# Folded into keys, so that the policy draws the same numbers with and without this critic.
_FOR_GROUPS = 2**30


class _Network(nn.Module):
    """It has an encoder of its own. Each member's memory stands for what it has seen before."""

    encoder: ObservationEncoder
    critic: GroupCritic

    def __call__(self, members: Members, actions: jax.Array | None, gains: Tree) -> tuple:
        shape = members.present.shape
        encoded = self.encoder(merge_axes(members.observation), False, gains)
        parts = encoded.reshape(*shape, -1), members.memory, members.deciding[..., None]
        return self.critic(jnp.concatenate(parts, axis=-1), members.present, actions)


def init_group_critic(settings: PPOSettings, model: Model, key: jax.Array) -> Weights:
    """Its statistics are those of the returns, and any Flax collections of the encoder."""
    observation, _, memory = model.network.blank_inputs(1, 1)
    members = Members(observation, memory, *jnp.ones((2, 1, 1), bool))
    layout = model.layout
    choices = jnp.zeros((1, 1, len(layout.branches)), jnp.int32)
    action = Action(jnp.zeros((1, 1, layout.dimensions)), choices)
    inputs = _inputs(model, members, action)
    variables = dict(_network(model).init(jax.random.fold_in(key, _FOR_GROUPS), *inputs))
    params = variables.pop("params")
    statistics = RunningStatistics.init(0.0), variables
    return Weights(params, make_optimizer(settings).init(params), statistics)


def learn_in_groups(
    settings: PPOSettings,
    state: State,
    rows: Block,
    groups: Groups | None,
    key: jax.Array,
    rate: ArrayLike | None,
    axis: Axis,
) -> tuple[State, jax.Array, Metrics]:
    """The state with its group critic trained, the advantages [T, L] from before, and metrics.

    With the group's value V, the return is G_t = r_t + gamma ((1 - lambda) V_t+1 + lambda G_t+1),
    and the advantage is G - B for the agent's baseline B. Both V and B learn to predict G.
    """
    if groups is None:
        raise MatineeError(
            "group_critic needs a game with several agents, such as a PettingZoo, JaxMARL or Unity "
            "game. Leave it out here."
        )
    assert state.group
    model, weights, network = state.model, state.group, _network(state.model)
    (returns, collections), shape = weights.statistics, groups.now.present.shape

    def predict(params: Tree, members: Members, action: Action | None = None) -> tuple:
        return network.apply({"params": params, **collections}, *_inputs(model, members, action))

    def in_table(x: jax.Array) -> jax.Array:
        return jnp.zeros(groups.now.present.size).at[groups.place].set(x).reshape(shape)

    values, baselines = predict(weights.params, groups.now, groups.action)
    value = returns.denormalize(values[groups.place // shape[1]])
    baseline = returns.denormalize(baselines.ravel()[groups.place])
    next_value = returns.denormalize(predict(weights.params, groups.after)[0][groups.successor])
    marks = settings.gamma * rows.discount, rows.cut, rows.valid
    target = value + generalized_advantages(
        rows.reward, *marks, value, next_value, settings.gae_lambda
    )
    if settings.normalize_returns:
        returns = returns.update(target, rows.valid, axis)
    weight, minibatches = shares(rows.valid, axis), settings.minibatches
    table = groups.now, groups.action, in_table(returns.normalize(target)), in_table(weight)
    table = merge_axes(as_sequences(jax.tree.map(lambda x: x[None], table), 1, minibatches))
    key = jax.random.fold_in(key, _FOR_GROUPS)
    indices = deal(key, len(table[-1]), settings.epochs, minibatches, axis)

    def update(weights: Weights, index: jax.Array) -> tuple[Weights, Metrics]:
        members, action, target, weight = take(table, indices[index])

        def loss(params: Tree) -> Loss:
            values, baselines = predict(params, members, action)
            errors = (values[:, None] - target) ** 2, (baselines - target) ** 2
            metrics = {"value_loss": errors[0], "baseline_loss": errors[1]}
            return Loss(settings.value_weight * (errors[0] + errors[1] / 2), metrics)

        gradients, metrics, _ = mean_gradients(loss, weights.params, weight * minibatches, axis)
        return weights.stepped(gradients, make_optimizer(settings, axis, rate)), metrics

    weights, metrics = repeat(update, weights, len(indices), axis)
    for name, x in ("value", value), ("baseline", baseline):
        metrics[name] = total((weight * x).sum(), axis) * state.reward_unit
    state = state.replace(group=weights._replace(statistics=(returns, collections)))
    return state, jnp.where(rows.valid, target - baseline, 0), prefixed("group", metrics)


def _network(model: Model) -> _Network:
    own = model.network
    encoder = ObservationEncoder(model.spec.observation, own.encoder, own.encoder_width)
    return _Network(encoder, GroupCritic(own.critic_hidden, own.activation))


def _inputs(model: Model, members: Members, action: Action | None) -> tuple[Members, Any, Tree]:
    members = members._replace(observation=model.prepare(members.observation))
    if action is None:
        return members, None, model.gains
    return members, jnp.concatenate(effective(model.layout, action), axis=-1), model.gains
