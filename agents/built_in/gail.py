"""Generative adversarial imitation (Ho and Ermon, arXiv 1606.03476)."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from ...networks.actor_critic import Features
from ...networks.distributions import effective
from ...utils.backend.layers import dense
from ...utils.block import Block
from ...utils.settings import NonNegative
from ...utils.trees import merge_axes, take
from ..descent import Loss, Metrics, Weights
from ..model import Model
from ..parts import Stream
from ..settings import AgentSettings
from ..task import Task
from .imitation import Imitation
from .learned_reward import LearnedReward, layers, weights_of
from .random_shift import RandomShift

_SUREST = 16.0  # the largest logit that a reward follows
_LATENT, _INFORMATION, _BETA_RATE = 128, 0.5, 5e-4  # of the bottleneck


@dataclass(frozen=True, kw_only=True)
class GAIL(Imitation, LearnedReward):
    """Rewards steps that a discriminator D cannot tell from the demonstrations.

    D minimises -log D(expert) - log(1 - D(policy)), and a step earns -log(1 - D). The rewards in
    the demonstrations are not used.

    Example:
        agent = PPO(parts=[GAIL(demonstrations="expert")], reward_weight=0)
    """

    use_actions: bool = True
    """Show the discriminator each step's action, and whether it ended in a termination."""
    gradient_penalty: NonNegative = 10.0
    """The weight of (|gradient of D| - 1)^2, at points between the two kinds of steps."""
    use_vail: bool = False
    """Limit what the discriminator can know by a variational bottleneck (arXiv 1810.00821)."""
    reward: Literal["positive", "neutral", "negative"] = "positive"
    """-log(1 - D) also pays for staying alive, log D for ending soon, and their sum for neither."""

    def streams(self) -> dict[str, Stream]:
        return {self.name: Stream(self.strength, self.gamma)}

    def prepare(self, task: Task, agent: AgentSettings) -> Self:
        part = super().prepare(task, agent)
        shifts = [x.prepare(task, agent) for x in agent.parts if isinstance(x, RandomShift)]
        return part.holding(expert=part.held("expert"), shifts=shifts)

    def init(self, model: Model, key: jax.Array) -> Weights:
        encoder_key, layers_key = jax.random.split(key)
        own = Weights(statistics=self.first_statistics(model))
        encoder = self.encoding(model).init(encoder_key, self.blank_inputs(own, model))
        params = {"encoder": weights_of(encoder, self), "beta": jnp.float32(0)}
        step = self._encode(own._replace(params=params), model, self._expert_rows(model, key, 1))
        return own._replace(params=params | {"layers": self._network.init(layers_key, step)})

    def transform(self, own: Weights, model: Model, rows: Block, key: jax.Array) -> Block:
        logit, _ = self._judge(own, self._encode(own, model, rows))
        logit = logit.clip(-_SUREST, _SUREST).reshape(rows.valid.shape)
        forms = {"positive": nn.softplus(logit), "neutral": logit, "negative": -nn.softplus(-logit)}
        return rows.with_stream(self.name, forms[self.reward])

    def loss(
        self,
        own: Weights,
        model: Model,
        rows: Block,
        features: tuple[Features, ...],
        key: jax.Array,
        progress: ArrayLike,
    ) -> Loss:
        draw_key, blend_key, *noise_keys = jax.random.split(key, 5)
        ours = self._encode(own, model, rows)
        theirs = self._encode(own, model, self._expert_rows(model, draw_key, len(ours)))
        our_logit, our_information = self._judge(own, ours, noise_keys[0])
        their_logit, their_information = self._judge(own, theirs, noise_keys[1])
        value = nn.softplus(our_logit) + nn.softplus(-their_logit)
        metrics: Metrics = {
            "cross_entropy": value,
            "policy_estimate": nn.sigmoid(our_logit),
            "expert_estimate": nn.sigmoid(their_logit),
        }
        if self.gradient_penalty:
            blend = ours + jax.random.uniform(blend_key, ours.shape) * (theirs - ours)
            slope = jax.grad(lambda x: nn.sigmoid(self._judge(own, x, noise_keys[2])[0]).sum())
            norm = jnp.sqrt(jnp.square(slope(stop_gradient(blend))).sum(-1) + 1e-7)
            metrics["gradient_penalty"] = self.gradient_penalty * jnp.square(norm - 1)
            value += metrics["gradient_penalty"]
        if self.use_vail:
            beta, information = own.params["beta"], our_information + their_information
            excess = information - _INFORMATION
            # The second term is 0, and its gradient raises beta while there is an excess.
            value += stop_gradient(beta) * excess
            value += (stop_gradient(beta) - beta) * stop_gradient(excess)
            metrics |= {"kl": information, "beta": jnp.full_like(value, beta)}
        return Loss(*jax.tree.map(lambda x: x.reshape(rows.valid.shape), (value, metrics)))

    def optimizer(self) -> optax.GradientTransformation:
        dual = optax.chain(optax.sgd(_BETA_RATE), optax.keep_params_nonnegative())
        roles = {"encoder": "network", "layers": "network", "beta": "dual"}
        return optax.partition({"network": super().optimizer(), "dual": dual}, roles)

    @property
    def _network(self) -> _Discriminator:
        return _Discriminator(self.hidden, self.use_vail)

    def _expert_rows(self, model: Model, key: jax.Array, count: int) -> Block:
        """Shifted as the policy's rows are, or the shift alone would tell the two apart."""
        rows = self.expert.sample(key, count)
        for number, shift in enumerate(self.held("shifts")):
            rows = shift.transform(Weights(), model, rows, jax.random.fold_in(key, 2 + number))
        return take(rows, 0)

    def _encode(self, own: Weights, model: Model, rows: Block) -> jax.Array:
        """All that the discriminator sees of `rows` [...], as [B, F]."""
        inputs = self.inputs(own, model, rows.observation, rows.valid.ndim)
        encoded: Any = self.encoding(model).apply(own.params["encoder"], inputs, gains=model.gains)
        if not self.use_actions:
            return encoded
        action = *effective(model.layout, rows.action), (rows.discount == 0)[..., None]
        return jnp.concatenate([encoded, *merge_axes(action, rows.valid.ndim)], axis=-1)

    def _judge(self, own: Weights, steps: jax.Array, key: jax.Array | None = None) -> Any:
        return self._network.apply(own.params["layers"], steps, key)


class _Discriminator(nn.Module):
    hidden: tuple[int, ...]
    has_bottleneck: bool

    @nn.compact
    def __call__(self, steps: jax.Array, key: jax.Array | None = None) -> tuple[jax.Array, Any]:
        """The logit [B] of being the expert's, and the information [B] that passes the bottleneck.

        The bottleneck is noisy only if there is a `key`.
        """
        x, information = layers(self.hidden)(steps), None
        if self.has_bottleneck:
            small = nn.initializers.variance_scaling(0.02, "fan_in", "normal")
            x = dense(_LATENT, kernel_init=small)(x)
            std = self.param("std", nn.initializers.ones, (_LATENT,))
            information = 0.5 * (x**2 + std**2 - 1 - jnp.log(std**2 + 1e-7)).sum(-1)
            x = x if key is None else x + std * jax.random.normal(key, x.shape)
        small = nn.initializers.variance_scaling(0.04, "fan_avg", "uniform")
        return dense(1, kernel_init=small)(x)[:, 0], information
