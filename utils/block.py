"""The one format in which experience travels from a collector to an agent."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from .specs import Tree

if TYPE_CHECKING:
    from .actions import Action

_NOTHING: dict[str, Any] = {}


class Members(NamedTuple):
    """N groups at one step each, with room for M agents in a group."""

    observation: Tree  # [N, M, ...]
    memory: Any  # float32 [N, M, size], as it was before the step
    present: Any  # bool [N, M]; the other entries hold finite numbers
    deciding: Any  # bool [N, M]; one that only waits shows its last observation and action


class Groups(NamedTuple):
    """What a group critic sees of a block. Each step of a group is held once for all its rows."""

    now: Members
    action: Action  # [N, M, ...], of the members in `now`
    after: Members  # those that play on; they are what an agent that has left bootstraps from
    place: Any  # int32 [T, L]: each row's agent in `now`, as n * M + m
    successor: Any  # int32 [T, L]: its group's next step in `after`


class Block(NamedTuple):
    """Transitions with the leading axes [time, lane].

    Unless a row is `cut`, the lane's next row (in this block or the next) starts from its
    `next_observation`. An invalid row is always cut, and holds finite numbers.

    A lane is one environment's, or one agent's, sequence of steps.

    Example:
        targets = block.reward + 0.99 * block.discount * next_values  # [T, L]
    """

    observation: Tree
    mask: Any  # bool [T, L, spec.mask_size], true where an option is allowed
    memory: Any  # float32 [T, L, size], as it was before the step
    action: Action
    extras: Tree  # what the agent's `act` returned beside the action
    reward: Any  # float32 [T, L]
    next_observation: Tree  # the true successor, even where the episode ended
    next_mask: Any
    discount: Any  # float32 [T, L]; 0 only at a real termination
    cut: Any  # bool [T, L]; a return stops here and bootstraps from `next_observation`
    first: Any  # bool [T, L]; an episode starts here, so `memory` is zero
    valid: Any  # bool [T, L]; false for padding, which no loss or statistic may count
    info: dict[str, Any] = _NOTHING  # float32 [T, L, ...]: what the agent asked to hear of a step
    streams: dict[str, Any] = _NOTHING  # float32 [T, L]: the further rewards that parts have added
    groups: Groups | None = None  # for a group critic; `reward` and `discount` are then the group's

    def with_stream(self, name: str, reward: Any) -> Block:
        """These rows with the rewards [T, L] of one more stream."""
        return self._replace(streams={**self.streams, name: reward})
