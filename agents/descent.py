"""Gradient steps on any weights, and compiled loops of them, on any number of devices."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ..utils.axes import Axis, device_count, total
from ..utils.backend import apply_if, on_accelerator
from ..utils.specs import Tree
from .optimizer import summed

type Metrics = dict[str, jax.Array]


class Loss(NamedTuple):
    """A loss and its metrics, each per sample; `descend` takes the weighted means.

    Example:
        Loss(error**2, {"error": abs(error)})
    """

    value: jax.Array
    metrics: Metrics
    collections: dict[str, Tree] | None = None  # from `Model.training_features`

    def plus(self, other: Loss) -> Loss:
        return self._replace(value=self.value + other.value, metrics=self.metrics | other.metrics)


class Weights(NamedTuple):
    """Weights that are not the model's, with all that belongs to them. Each may be any tree.

    Example:
        Weights(params, optax.adam(1e-3).init(params), RunningStatistics.init(0.0))
    """

    params: Tree = None
    optimizer: optax.OptState = None
    statistics: Tree = None  # whatever is kept but not learned by gradient

    def stepped(self, gradients: Tree, optimizer: optax.GradientTransformation) -> Weights:
        changes, state = optimizer.update(gradients, self.optimizer, self.params)
        return self._replace(params=optax.apply_updates(self.params, changes), optimizer=state)


def descend(
    weights: Weights,
    loss: Callable[[Tree], Loss],
    optimizer: optax.GradientTransformation,
    shares: jax.Array,
    axis: Axis = None,
) -> tuple[Weights, Metrics]:
    """One step of `optimizer` on sum_i shares_i * loss(params)_i, summed over the devices.

    Args:
        weights: The params, and `optimizer`'s state for them.
        loss: From params to a `Loss` per sample [...].
        shares: [...], summing to 1 over all devices, as from `utils.axes.shares(valid, axis)`.
        axis: The name of the devices' axis, or None.

    Returns:
        The new weights, and the mean of the loss and of each metric over all devices.

    Example:
        adam = optax.adam(1e-3)
        weights = Weights(params, adam.init(params))
        weights, metrics = descend(weights, loss, adam, shares(rows.valid, axis), axis)
    """
    gradients, metrics, _ = mean_gradients(loss, weights.params, shares, axis)
    return weights.stepped(gradients, summed(optimizer, axis)), total(metrics, axis)


def mean_gradients(
    loss: Callable[[Tree], Loss], params: Tree, shares: jax.Array, axis: Axis
) -> tuple[Tree, Metrics, Tree]:
    """This device's share of the gradients and of the metrics, and the loss's collections."""

    def mean_loss(params: Tree) -> tuple[jax.Array, Loss]:
        result = loss(params)
        return (shares * result.value).sum(), result

    (value, result), gradients = jax.value_and_grad(mean_loss, has_aux=True)(params)
    metrics = {
        name: (shares * x).sum() if jnp.ndim(x) else jnp.float32(x) / device_count(axis)
        for name, x in result.metrics.items()
    }
    return gradients, {"loss": value, **metrics}, result.collections


def repeat[Carry](
    step: Callable[[Carry, jax.Array], tuple[Carry, Metrics]],
    carry: Carry,
    count: ArrayLike,
    axis: Axis,
    stop: Callable[[Metrics], jax.Array] | None = None,
    most: int | None = None,
) -> tuple[Carry, Metrics]:
    """Call `step(carry, index)` `count` times or until `stop`; average its metrics.

    Those are each device's share, as from `Agent.descend`, and are summed over `axis`.

    With a Python integer as `count`, the loop has a fixed length and `jax.grad` passes through it.
    For a traced `count`, give its upper bound as `most`: an accelerator then makes that many turns
    and discards the surplus, which is quicker there than a loop of unknown length.

    Example:
        def step(state, index):
            return agent.descend(state, loss, weights, progress, axis)

        state, metrics = repeat(step, state, 8, axis)
    """
    step = jax.jit(step, inline=True)  # traced once, for the metrics' names and for the loop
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
