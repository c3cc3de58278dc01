"""The settings of agents that learn from replay."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Interval

from ...utils.settings import (
    OPEN,
    SWEEPABLE,
    Count,
    Fraction,
    NonNegative,
    Open,
    Rows,
    Whole,
    Widths,
)
from ..settings import Activation, AgentSettings, Schedule


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(AgentSettings):
    learning_rate: Annotated[Open[NonNegative | Callable[..., Any]], SWEEPABLE] = OPEN
    schedule: Open[Schedule] = OPEN
    hidden: Open[Widths] = OPEN
    activation: Open[Activation | Callable[..., Any]] = "relu"
    batch: Open[Rows] = OPEN
    """Transitions per gradient step."""
    updates_per_step: Open[Annotated[float, Interval(gt=0, le=10_000)]] = OPEN
    """Gradient steps per environment step; it may be fractional."""
    warmup: Open[Whole] = OPEN
    """Environment steps before the first gradient step."""
    random_warmup: bool = True
    """Act uniformly at random during the warm-up, instead of with the policy."""
    capacity: Open[Count] = OPEN
    """Transitions that replay holds."""
    n_step: Open[Annotated[int, Interval(ge=1, le=1024)]] = OPEN
    """Rewards that a target sums before it bootstraps; by default 1, or up to 3 for SAC."""
    burn_in: Annotated[int, Interval(ge=0, le=2**16)] = 8
    """With memory: steps before each replayed sequence that warm up the state and have no loss."""
    tau: Annotated[Fraction, SWEEPABLE] = 0.02
    """How far the target critics move towards the critics in each gradient step."""
