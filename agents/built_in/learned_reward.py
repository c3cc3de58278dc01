"""What the parts share that pay a reward from a network of their own."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Self

import flax.linen as nn
import jax
import numpy as np
import optax
from annotated_types import MinLen

from ...networks.mlp import MLP
from ...networks.observation import ObservationEncoder, takes_width
from ...utils.axes import Axis
from ...utils.block import Block
from ...utils.errors import MatineeError
from ...utils.settings import Fraction, NonNegative, Positive, Size, Widths
from ...utils.specs import Real, Tree, leaves
from ...utils.statistics import RunningStatistics
from ...utils.trees import merge_axes
from ..descent import Metrics, Weights
from ..model import Model
from ..optimizer import make_optimizer
from ..parts import Part
from ..selection import Selection
from ..settings import AgentSettings
from ..task import Task

_LIMIT = 5.0  # deviations, to which standardised observations are clipped


@dataclass(frozen=True, kw_only=True)
class LearnedReward(Part):
    """The network is its own, and takes nothing from the agent's settings."""

    strength: Positive = 1.0
    """The weight of its reward beside the task's."""
    gamma: Fraction = 0.99
    """The discount of its reward."""
    learning_rate: NonNegative = 1e-3
    """The step size of its own Adam, which takes a step whenever the agent's does."""
    hidden: Annotated[Widths, MinLen(1)] = (64, 64)
    """Widths of its hidden layers."""
    encoder: Any = None
    """Its encoder, in the forms that the agent's setting of this name takes."""
    encoder_width: Size = 128
    """Features that a named encoder gives."""
    normalize_observations: bool = True
    """Standardise real-valued leaves by running statistics of its own."""

    def prepare(self, task: Task, agent: AgentSettings) -> Self:
        is_given = self.encoder_width != LearnedReward.encoder_width
        if is_given and not takes_width(task.spec.observation, self.encoder):
            raise MatineeError(
                f"The encoder_width of the part {self.name} would be ignored: no encoder here "
                "takes its width from it. Size its layers with hidden."
            )
        return self

    def learn(
        self, own: Weights, model: Model, rows: Block, key: jax.Array, axis: Axis
    ) -> tuple[Weights, Metrics]:
        seen = self._view(own, model).observe(rows.observation, rows.valid, axis).statistics
        return own._replace(statistics=own.statistics | {"observations": seen}), {}

    def optimizer(self) -> optax.GradientTransformation:
        return adam(self.learning_rate)

    def first_statistics(self, model: Model) -> dict[str, Tree]:
        specs = leaves(model.spec.observation) if self.normalize_observations else {}
        tracked = {path: np.zeros(x.shape) for path, x in specs.items() if isinstance(x, Real)}
        return {"observations": RunningStatistics.init(tracked)}

    def inputs(self, own: Weights, model: Model, observation: Tree, batch_axes: int) -> Tree:
        """Raw observations [..., *shape] as the one batch [B, *shape] that `encoding` takes."""
        return merge_axes(self._view(own, model).prepare(observation), batch_axes)

    def blank_inputs(self, own: Weights, model: Model) -> Tree:
        return self.inputs(own, model, model.network.blank_inputs(1)[0], 1)

    def encoding(self, model: Model) -> ObservationEncoder:
        spec = model.spec.observation
        return ObservationEncoder(spec, self.encoder, self.encoder_width, parent=None)

    def _view(self, own: Weights, model: Model) -> Model:
        """The model with the part's statistics, which go on where the agent's are frozen."""
        statistics = own.statistics["observations"]
        return dataclasses.replace(model, statistics=statistics, limit=_LIMIT, frozen=Selection())


class Body(nn.Module):
    """From `LearnedReward.inputs` to features [B, hidden[-1]]."""

    encoder: ObservationEncoder
    hidden: tuple[int, ...]

    @nn.compact
    def __call__(self, inputs: Tree, gains: dict[str, jax.Array]) -> jax.Array:
        return layers(self.hidden)(self.encoder(inputs, gains=gains))


def layers(sizes: tuple[int, ...]) -> MLP:
    """As in ML-Agents, since the size of a reward, and so a tuned strength, depends on them."""
    return MLP(sizes, "swish", kernel_init=nn.initializers.he_normal())


def adam(rate: Any) -> optax.GradientTransformation:
    return make_optimizer(AgentSettings(), rate=rate)


def weights_of(variables: Any, part: Part) -> Tree:
    if others := variables.keys() - {"params"}:
        raise MatineeError(
            f"The encoder of the part {part.name} has the Flax variables {min(others)}, which a "
            "part does not update. Use LayerNorm in place of BatchNorm."
        )
    return dict(variables)
