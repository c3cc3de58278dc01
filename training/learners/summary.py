"""What happened since the last row of metrics."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Fault(NamedTuple):
    """The first thing that went wrong."""

    field: str  # such as "reward", "observation/vel" or "critic_loss"
    after: int  # environment steps since the summary began
    lane: int | None = None  # None if it arose in learning


@dataclass
class Summary:
    steps: int = 0
    updates: int = 0
    dropped: int = 0
    sums: dict[str, list[float]] = field(default_factory=dict)  # name: [sum, count]
    fault: Fault | None = None
    # For a curriculum: of each episode on the host that began and ended in the present lesson.
    returns: list[float] = field(default_factory=list)

    def add(self, name: str, total: float, count: float = 1) -> None:
        if count:
            entry = self.sums.setdefault(name, [0.0, 0.0])
            entry[0] += float(total)
            entry[1] += float(count)

    def add_episode(self, episode_return: float, length: int, is_of_lesson: bool) -> None:
        self.add("episode_return", episode_return)
        self.add("episode_length", length)
        if is_of_lesson:
            self.returns.append(float(episode_return))

    def absorb(self, later: Summary) -> None:
        if later.fault and not self.fault:
            self.fault = later.fault._replace(after=self.steps + later.fault.after)
        self.steps += later.steps
        self.updates += later.updates
        self.dropped += later.dropped
        self.returns += later.returns
        for name, (total, count) in later.sums.items():
            self.add(name, total, count)

    def means(self) -> dict[str, float]:
        """A figure that never came up, such as the return when no episode ended, is left out."""
        means = {name: total / count for name, (total, count) in sorted(self.sums.items())}
        return means | {"episodes": int(self.sums.get("episode_return", (0, 0))[1])}
