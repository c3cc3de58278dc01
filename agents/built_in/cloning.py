"""Behavioural cloning beside reinforcement learning, and demonstrations in replayed batches."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Self

import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Interval
from jax.typing import ArrayLike

from ...networks.actor_critic import Features
from ...networks.distributions import draw_noise, effective
from ...utils.axes import Axis, device_count, own_part, shares
from ...utils.backend import apply_if
from ...utils.block import Block
from ...utils.errors import MatineeError
from ...utils.settings import OPEN, NonNegative, Open, Positive, Rows, Size
from ...utils.specs import Tree
from ...utils.trees import select, take
from ..descent import Loss, Metrics, Weights, descend, repeat
from ..model import Model
from ..replay import Places, Replay
from ..settings import AgentSettings
from ..task import Task
from .imitation import Imitation
from .learned_reward import adam

_MOST_UPDATES = 32
_USUAL_SHARE, _USUAL_WEIGHT, _USUAL_RATE = 0.25, 5.0, 1e-3
# The term asks for no more than this probability. Asking for certainty would contradict SAC's
# entropy target, and the temperature would rise until it drowned the rewards.
_LIKELY = 0.6


@dataclass(frozen=True, kw_only=True)
class Cloning(Imitation):
    """Trains the actor to act as the demonstrations do, less and less as the run goes on.

    The loss is mean((a - a_expert)^2) over the continuous dimensions plus mean(-log p(expert's
    option)) over the branches. With PPO, an Adam of its own lowers it after each learning phase.
    With SAC it joins the agent's loss, and demonstrations make up a share of each batch, so that
    the critics learn what they earned.

    Example:
        agent = SAC(parts=[Cloning(demonstrations="expert")])
    """

    weight: Open[NonNegative] = OPEN
    """The first weight of its loss in the agent's own; by default 5 with SAC."""
    learning_rate: Open[NonNegative] = OPEN
    """In place of a weight: the first step size of its own Adam; by default 0.001 with PPO."""
    until: Positive | None = 0.5
    """The share of the run over which either falls linearly to 0. With none, it stays."""
    batch: Rows = 128
    """Demonstrated steps per gradient step; at most as many as there are."""
    epochs: Size | None = None
    """Passes over the demonstrations after each learning phase. With none, it takes a gradient step
    for each new step, and at most 32."""
    epoch_size: Rows | None = None
    """The most demonstrated steps in one of those passes."""
    shrink_noise: bool = False
    """Compare a sampled action, not the mean, so that the policy's noise shrinks too."""
    replay_share: Open[Annotated[float, Interval(ge=0, lt=1)]] = OPEN
    """The share of each replayed batch that is demonstrations; by default 0.25."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epoch_size and not self.epochs:
            raise MatineeError("Cloning's epoch_size would be ignored. Give epochs too.")
        if self.weight and self.learning_rate:
            raise MatineeError("Give Cloning a weight or a learning_rate, not both.")

    @property
    def has_loss(self) -> bool:
        return bool(self.weight)

    def prepare(self, task: Task, agent: AgentSettings) -> Self:
        usual = _USUAL_SHARE if agent.has_replay else 0.0
        share = usual if self.replay_share is None else self.replay_share
        if share and not agent.has_replay:
            raise MatineeError("Cloning's replay_share needs replay. Use SAC, or leave it out.")
        weight, rate = self.weight or 0.0, self.learning_rate or 0.0
        if self.weight is None and self.learning_rate is None:
            # No temperature can outweigh a separate Adam, so SAC's would rise without end if the
            # demonstrations left too little entropy, as actions at the bounds do.
            weight, rate = (_USUAL_WEIGHT, 0.0) if agent.has_replay else (0.0, _USUAL_RATE)
        if not (share or weight or rate):
            raise MatineeError("Cloning would do nothing. Give it a learning_rate above 0.")
        if self.epochs and not rate:
            raise MatineeError("Cloning's epochs would be ignored. Give a learning_rate too.")
        if share and (wanted := [name for part in agent.parts for name in part.info()]):
            raise MatineeError(
                f"A part needs the info {wanted[0]!r}, which demonstrations do not hold, so they "
                "cannot join replayed batches. Give Cloning a replay_share of 0."
            )
        part, length = super().prepare(task, agent), agent.sequence if agent.memory else 1
        expert = part.held("expert")
        held = {"expert": expert, "length": length, "ages": _sequence_ages(expert, length)}
        return replace(part, replay_share=share, weight=weight, learning_rate=rate).holding(**held)

    def init(self, model: Model, key: jax.Array) -> Weights:
        actor = model.side_params("actor")
        return Weights(optimizer=adam(0.0).init(actor)) if self.learning_rate else Weights()

    def resample(self, windows: Block, replay: Replay, places: Places, key: jax.Array) -> Block:
        length, count = windows.valid.shape
        if not (mixed := math.ceil(wanted := self.replay_share * count)):
            return windows
        expert, (place_key, share_key) = self.expert, jax.random.split(key)
        rows = expert.read(expert.draw(place_key, mixed), length)
        rows = rows._replace(memory=jnp.zeros_like(windows.memory[:, :mixed]))
        # A fraction of a window is left to chance. With memory, a device may have only one window.
        is_shown = jax.random.uniform(share_key) < wanted - np.arange(mixed)
        rows = select(is_shown[None], rows, take(windows, np.s_[:, :mixed]))
        return jax.tree.map(lambda x, y: jnp.concatenate([x, y[:, mixed:]], axis=1), rows, windows)

    def loss(
        self,
        own: Weights,
        model: Model,
        rows: Block,
        features: tuple[Features, ...],
        key: jax.Array,
        progress: ArrayLike,
    ) -> Loss | None:
        if not self.weight:
            return None
        batch, noise = self._batch(model, key, None)
        error = (shares(batch.valid, None) * self._error(model, batch, noise, _LIKELY)).sum()
        weight = self.weight * self._left(progress)
        return Loss(weight * error, {"loss": error, "weight": weight})

    def refine(
        self,
        own: Weights,
        model: Model,
        rows: Block,
        key: jax.Array,
        progress: ArrayLike,
        axis: Axis,
    ) -> tuple[Weights, Model, Metrics]:
        if not self.learning_rate:
            return own, model, {}
        left = self._left(progress)
        rate, devices = self.learning_rate * left, device_count(axis)

        def step(weights: Weights, index: jax.Array) -> tuple[Weights, Metrics]:
            batch, noise = self._batch(model, jax.random.fold_in(key, index), axis)

            def loss(params: Tree) -> Loss:
                trained = model.with_params(params).keeping_frozen(model)
                return Loss(self._error(trained, batch, noise), {})

            return descend(weights, loss, adam(rate), shares(batch.valid, axis), axis)

        def clone(before: tuple[Weights, Metrics]) -> tuple[Weights, Metrics]:
            return repeat(step, before[0], self._updates(rows.valid.size * devices), axis=None)

        start = own._replace(params=model.side_params("actor")), {"loss": jnp.float32(0)}
        weights, metrics = apply_if(left > 0, clone, start) if self.until else clone(start)
        metrics = metrics | {"learning_rate": rate}
        return weights._replace(params=None), model.with_params(weights.params), metrics

    @property
    def _steps(self) -> int:
        return int(self.held("expert").size[0])

    def _left(self, progress: ArrayLike) -> jax.Array:
        return jnp.maximum(1 - progress / self.until, 0) if self.until else jnp.float32(1)

    def _updates(self, new_steps: int) -> int:
        if not self.epochs:
            return min(new_steps, _MOST_UPDATES)
        return self.epochs * max(min(self.epoch_size or self._steps, self._steps) // self.batch, 1)

    def _batch(self, model: Model, key: jax.Array, axis: Axis) -> tuple[Block, jax.Array]:
        """This device's sequences [S, B], each within one episode, and noise for their actions."""
        length, ages, devices = self.held("length"), self.held("ages"), device_count(axis)
        count = devices * -(-min(self.batch, self._steps) // (length * devices))
        place_key, noise_key = jax.random.split(key)
        age = own_part(jax.random.choice(place_key, ages, (count,)), axis)
        rows = self.expert.read(Places(jnp.zeros_like(age), age), length)
        has_ended = rows.cut.cumsum(0) - rows.cut > 0
        noise = own_part(draw_noise(model.layout, noise_key, (length, count)), axis, 1)
        return rows._replace(valid=rows.valid & ~has_ended), noise

    def _error(self, model: Model, rows: Block, noise: jax.Array, enough: float = 1) -> jax.Array:
        """An expert's option costs nothing once its probability is `enough`."""
        layout, memory = model.layout, model.network.blank_inputs(*rows.valid.shape)[2]
        load = jnp.zeros_like(rows.valid) if memory.size else None
        (actor,) = model.features(rows.observation, jnp.asarray(memory), load, sides=("actor",))
        policy = model.distribution(actor, rows.mask)
        action = policy.sample(noise) if self.shrink_noise else policy.mode()
        wanted, options = effective(layout, rows.action)
        squared = (jnp.square(action.continuous - wanted) * layout.usage(options)[0]).sum(-1)
        shortfalls = jnp.maximum(math.log(enough) - policy.log_probabilities, 0)
        surprise = (options * shortfalls).sum(-1)
        return squared / max(layout.dimensions, 1) + surprise / max(len(layout.branches), 1)


def _sequence_ages(replay: Replay, length: int) -> np.ndarray:
    """Where sequences begin, if each episode is divided into pieces of `length` steps."""
    first = np.asarray(replay.rows.first[0])
    steps = np.arange(len(first), dtype=np.int32)
    within_episode = steps - np.maximum.accumulate(np.where(first, steps, 0))
    return steps[::-1][within_episode % length == 0]
