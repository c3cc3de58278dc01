"""PPO's settings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from ...utils.settings import (
    OPEN,
    SWEEPABLE,
    Fraction,
    NonNegative,
    Open,
    Positive,
    Rows,
    Size,
    Widths,
)
from ..settings import Activation, AgentSettings, Schedule


@dataclass(frozen=True, kw_only=True)
class PPOSettings(AgentSettings):
    learning_rate: Annotated[Open[NonNegative | Callable[..., Any]], SWEEPABLE] = OPEN
    schedule: Open[Schedule] = OPEN
    max_grad_norm: Annotated[Positive | None, SWEEPABLE] = 0.5
    gamma: Annotated[Open[Fraction], SWEEPABLE] = OPEN
    hidden: Open[Widths] = OPEN
    activation: Open[Activation | Callable[..., Any]] = OPEN
    epochs: Open[Size] = OPEN
    """Passes over each rollout."""
    minibatches: Open[Rows] = OPEN
    """Gradient steps per pass."""
    gae_lambda: Annotated[Open[Fraction], SWEEPABLE] = OPEN
    """The weight of longer returns in the advantage."""
    clip: Annotated[Positive, SWEEPABLE] = 0.2
    """The objective clips the probability ratio to within this distance of 1."""
    final_clip: Annotated[NonNegative | None, SWEEPABLE] = None
    """Move `clip` linearly to this by the end of the run."""
    entropy: Annotated[Open[NonNegative], SWEEPABLE] = OPEN
    """The weight of the entropy bonus."""
    final_entropy: Annotated[NonNegative | None, SWEEPABLE] = None
    """Move `entropy` linearly to this by the end of the run."""
    value_weight: Annotated[NonNegative, SWEEPABLE] = 0.5
    """The weight of the critic's squared error."""
    target_kl: Annotated[Positive | None, SWEEPABLE] = None
    """End a learning phase early once a minibatch's KL estimate exceeds this."""
    steer_kl: Positive | None = 0.012
    """Lower the learning rate below its schedule while a phase's mean KL estimate exceeds this."""
    group_critic: bool = False
    """In a game: learn from the whole group's rewards, with a critic that sees all its members."""
    normalize_advantages: bool = True
    """Standardise the advantages of each rollout."""
    normalize_returns: bool = True
    """Let the critic learn returns standardised by their running statistics."""
    rescale_rewards: bool = True
    """Learn from very small or very large rewards in a unit of their own size."""
    initial_std: Open[Positive] = OPEN
    """The first deviation of continuous actions, where 1 is half the range between the bounds."""
    search_std: bool = True
    """If the first rollouts earn almost no reward, try narrower deviations, and keep one that
    earns."""
    squash: bool = False
    """As Brax: squash bounded actions with tanh, and let the deviation depend on the state."""
    action_scale: Positive = 1.0
    """Multiplies the network's mean and deviation; ML-Agents uses one third."""
    per_dimension: bool = False
    """As ML-Agents: clip each dimension's and branch's ratio alone, and average the continuous
    entropy over its dimensions."""
