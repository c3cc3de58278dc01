"""PPO's settings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from ...utils.settings import SWEEPABLE, Count, Fraction, NonNegative, Positive
from ..settings import AgentSettings, Schedule


@dataclass(frozen=True, kw_only=True)
class PPOSettings(AgentSettings):
    learning_rate: Annotated[NonNegative | Callable[..., Any], SWEEPABLE] = 1e-3
    schedule: Schedule = "linear"
    max_grad_norm: Annotated[Positive | None, SWEEPABLE] = 0.5
    gamma: Annotated[Fraction, SWEEPABLE] = 0.995
    epochs: Count | None = None
    """Passes over each rollout. By default 8, or 4 with images."""
    minibatches: Count | None = None
    """Gradient steps per pass."""
    gae_lambda: Annotated[Fraction, SWEEPABLE] = 0.97
    """The weight of longer returns in the advantage."""
    clip: Annotated[Positive, SWEEPABLE] = 0.2
    """How far the probability ratio may leave 1 before it stops paying."""
    final_clip: Annotated[NonNegative | None, SWEEPABLE] = None
    """Move `clip` linearly to this by the end of the run."""
    entropy: Annotated[NonNegative, SWEEPABLE] = 0.0
    """The weight of the entropy bonus."""
    final_entropy: Annotated[NonNegative | None, SWEEPABLE] = None
    """Move `entropy` linearly to this by the end of the run."""
    value_weight: Annotated[NonNegative, SWEEPABLE] = 0.5
    """The weight of the critic's squared error."""
    target_kl: Annotated[Positive | None, SWEEPABLE] = None
    """End a learning phase early once a minibatch's KL estimate exceeds this."""
    normalize_advantages: bool = True
    """Standardise the advantages of each rollout."""
    normalize_returns: bool = True
    """Let the critic learn returns standardised by their running statistics."""
    initial_std: Positive = 0.6
    """The first deviation of continuous actions, where 1 is half the range between the bounds."""
    action_scale: Positive = 1.0
    """Multiplies the network's mean and deviation; ML-Agents uses one third."""
    per_dimension: bool = False
    """As ML-Agents: clip each dimension's and branch's ratio alone, and average the continuous
    entropy over its dimensions."""
