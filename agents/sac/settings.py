"""SAC's settings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Interval

from ...utils.settings import SWEEPABLE, Count, Fraction, NonNegative, Positive, Rows, Whole, Widths
from ..settings import Activation, AgentSettings, Schedule


@dataclass(frozen=True, kw_only=True)
class SACSettings(AgentSettings):
    learning_rate: Annotated[NonNegative | Callable[..., Any] | None, SWEEPABLE] = None
    schedule: Schedule | None = None
    hidden: Widths | None = None
    activation: Activation | Callable[..., Any] | None = "relu"
    batch: Rows | None = None
    """Transitions per gradient step."""
    updates_per_step: Annotated[float, Interval(gt=0, le=10_000)] | None = None
    """Gradient steps per environment step; it may be fractional."""
    warmup: Whole | None = None
    """Environment steps before the first gradient step."""
    random_warmup: bool = True
    """Act uniformly at random during the warm-up, instead of with the policy."""
    capacity: Count | None = None
    """Transitions that replay holds."""
    n_step: Annotated[int, Interval(ge=1, le=1024)] | None = None
    """Rewards that a target sums before it bootstraps. By default 3, but 1 for three or more
    continuous dimensions with no branches, images or memory."""
    n_step_entropy: bool = True
    """Count the policy's entropy at every state within a target, as the soft return does, and
    not only at its last."""
    burn_in: Annotated[int, Interval(ge=0, le=2**16)] = 8
    """With memory: steps that only warm up the state before each replayed sequence."""
    tau: Annotated[Fraction, SWEEPABLE] = 0.02
    """How far the target critics move towards the critics in each gradient step."""
    rescale_rewards: bool = True
    """Learn from very small or very large rewards in a unit of their own size."""
    initial_temperature: Annotated[Positive | None, SWEEPABLE] = None
    """The first weight of the entropy; it is learned from there."""
    continuous_entropy: Annotated[float, SWEEPABLE] = -1.0
    """The entropy target of each continuous dimension."""
    discrete_entropy: Annotated[float, Interval(ge=0, lt=1), SWEEPABLE] = 0.5
    """The entropy target of each branch, as a share of the most that its mask allows."""
