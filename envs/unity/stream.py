"""Following the agents of one team of one behaviour in one run of one game."""

from collections.abc import Sequence

import numpy as np

from .behavior import Actions, split_name
from .schema import Proto


class Stream:
    """`number` is unique in the environment, and makes the game's own ids unique too."""

    def __init__(self, number: int, description: Proto) -> None:
        self.full_name: str = description.name
        self.name, self.team = split_name(self.full_name)
        self.actions = Actions(description)
        self.waiting: list[Proto] = []  # the decisions that the next reply must answer
        self._base = (number << 32) + 2**31  # ids are int32, and may be negative
        self._open: set[int] = set()

    def sort(self, records: Sequence[Proto], terminals: Rows, decisions: Rows) -> None:
        """Add the records of one message to the rows of their kind."""
        base, team, open_agents = self._base, self.team, self._open
        for record in records:
            agent = base + record.id
            known = agent in open_agents
            if not record.done:
                open_agents.add(agent)
                self.waiting.append(record)
                rows, interrupted = decisions, False
            elif known:
                open_agents.remove(agent)
                rows, interrupted = terminals, record.interrupted
            else:
                continue  # it ended before its first decision
            group = record.group
            rows.records.append(record)
            rows.numbers += agent, not known, interrupted, team, group and base + group

    def abandon(self) -> list[int]:
        """Forget the open trajectories, and return their agents."""
        agents = sorted(self._open)
        self._open.clear()
        self.waiting = []
        return agents


class Rows:
    """Records on their way into one batch, with what their streams know about them."""

    def __init__(self) -> None:
        self.records: list[Proto] = []
        self.numbers: list[int] = []

    def columns(self) -> dict[str, np.ndarray]:
        table = np.array(self.numbers, np.int64).reshape(-1, 5)
        return {
            "agent": table[:, 0],
            "first": table[:, 1].astype(bool),
            "interrupted": table[:, 2].astype(bool),
            "team": table[:, 3].astype(np.int32),
            "group": table[:, 4],
        }
