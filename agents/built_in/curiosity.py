"""The intrinsic curiosity module (Pathak et al., arXiv 1705.05363)."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ...networks.actor_critic import Features
from ...networks.distributions import effective, per_branch
from ...utils.actions import Action, ActionLayout
from ...utils.backend.layers import dense
from ...utils.block import Block
from ...utils.settings import Size
from ...utils.specs import Tree
from ...utils.trees import merge_axes
from ..descent import Loss, Weights
from ..model import Model
from .bonus import Bonus
from .learned_reward import Body, layers, weights_of

_FORWARD_WEIGHT, _INVERSE_WEIGHT = 2.0, 8.0


@dataclass(frozen=True, kw_only=True)
class Curiosity(Bonus):
    """Rewards steps whose outcome is hard to predict.

    A body f encodes observations. A forward model predicts f(s') from f(s) and the action, and a
    step earns its error e = |prediction - f(s')|^2 / 2. An inverse model tells the action from f(s)
    and f(s'), which keeps f to what the agent can influence. The loss is 2 e + 8 * inverse error.

    Example:
        run = matinee.train(PPO(parts=[Curiosity()]), "MountainCar-v0", steps=200_000)
    """

    model_width: Size = 64
    """The width of the hidden layer in the forward and in the inverse model."""

    def init(self, model: Model, key: jax.Array) -> Weights:
        own, layout = Weights(statistics=self.first_statistics(model)), model.layout
        blank = self.blank_inputs(own, model)
        action = Action(
            jnp.zeros((1, layout.dimensions)), jnp.zeros((1, len(layout.branches)), int)
        )
        variables = self._network(model).init(key, blank, blank, action, model.gains)
        return own._replace(params=weights_of(variables, self))

    def error(self, own: Weights, model: Model, rows: Block) -> jax.Array:
        return self._errors(own, model, rows)[0]

    def loss(
        self,
        own: Weights,
        model: Model,
        rows: Block,
        features: tuple[Features, ...],
        key: jax.Array,
        progress: ArrayLike,
    ) -> Loss:
        forward, inverse = self._errors(own, model, rows)
        metrics = {"forward_loss": forward, "inverse_loss": inverse}
        return Loss(_FORWARD_WEIGHT * forward + _INVERSE_WEIGHT * inverse, metrics)

    def _errors(self, own: Weights, model: Model, rows: Block) -> list[jax.Array]:
        axes = rows.valid.ndim
        now, then = (
            self.inputs(own, model, x, axes) for x in (rows.observation, rows.next_observation)
        )
        action = merge_axes(rows.action, axes)
        errors: Any = self._network(model).apply(own.params, now, then, action, model.gains)
        return [x.reshape(rows.valid.shape) for x in errors]

    def _network(self, model: Model) -> _Dynamics:
        return _Dynamics(Body(self.encoding(model), self.hidden), model.layout, self.model_width)


class _Dynamics(nn.Module):
    body: Body
    layout: ActionLayout
    width: int

    @nn.compact
    def __call__(
        self, now: Tree, then: Tree, action: Action, gains: dict[str, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """The forward and the inverse error, both [B]."""

        def predict(size: int, *inputs: jax.Array) -> jax.Array:
            return dense(size)(layers((self.width,))(jnp.concatenate(inputs, axis=-1)))

        layout, before, after = self.layout, self.body(now, gains), self.body(then, gains)
        continuous, options = effective(layout, action)
        predicted = predict(after.shape[-1], before, continuous, options)
        guess = predict(layout.dimensions + sum(layout.branches), before, after)
        means, logits = jnp.split(guess, [layout.dimensions], axis=-1)
        squared = (jnp.square(means - continuous) * layout.usage(options)[0]).sum(-1)
        surprise = -(options * per_branch(jax.nn.log_softmax, logits, layout.branches)).sum(-1)
        return 0.5 * jnp.square(predicted - after).sum(-1), squared + surprise
