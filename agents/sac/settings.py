"""SAC's settings."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval

from ...utils.errors import MatineeError
from ...utils.settings import OPEN, SWEEPABLE, Fraction, Open, Positive, Size
from ..off_policy.settings import OffPolicySettings

_FEWEST_BINS = 11


@dataclass(frozen=True, kw_only=True)
class SACSettings(OffPolicySettings):
    gamma: Annotated[Open[Fraction], SWEEPABLE] = OPEN
    final_rate: Annotated[Fraction, SWEEPABLE] = 0.2
    n_step_entropy: bool = True
    """Count the policy's entropy at every state within a target, as the soft return does, and
    not only at its last."""
    rescale_rewards: bool = True
    """Learn from rewards in a unit of about the deviation of the discounted return."""
    bins: Open[Annotated[int, Interval(ge=0, le=4096)]] = OPEN
    """The critics learn their value as a distribution over this many bins, or with 0 by squared
    error. By default 101, unless a subclass has its own critic_loss."""
    actor_stride: Size = 2
    """The actor learns from one in this many samples of a batch, and the critics from all."""
    average_critics: bool = True
    """Use the mean of the critics in place of the lower one, until an episode has terminated."""
    initial_temperature: Annotated[Open[Positive], SWEEPABLE] = OPEN
    """The first weight of the entropy; it is learned from there. By default from 0.01 in a short
    run to 1 in a long one."""
    continuous_entropy: Annotated[float, SWEEPABLE] = -0.5
    """The entropy target of each continuous dimension."""
    discrete_entropy: Annotated[float, Interval(ge=0, lt=1), SWEEPABLE] = 0.5
    """The entropy target of each branch, as a share of the most that its mask allows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bins and self.bins < _FEWEST_BINS:
            raise MatineeError(f"The setting bins must be 0 or at least {_FEWEST_BINS}.")
