"""Collecting for a group critic: what each group looked like at each step, and what it earned."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from ...envs.records import AgentRows, Records
from ...utils.block import Block, Groups, Members
from ...utils.specs import Tree
from .actor import Choice
from .collector import Collector, Episode

# The tables of a block only grow, by at least this factor, since each new size is compiled.
_GROWTH = 1.25


@dataclass(slots=True, eq=False)
class _Page:
    """The decisions, or the endings, of one step of the game."""

    observation: Tree
    memory: np.ndarray
    action: Any = None
    next_memory: Any = None


@dataclass(slots=True, eq=False)
class _Moment:
    """A group at one step: each member's latest row, and whether it is deciding now."""

    members: list[tuple[_Page, int, bool]]


@dataclass(slots=True, eq=False)
class _Group:
    key: int
    members: dict[int, _Member] = field(default_factory=dict)
    leavers: dict[int, _Leaver] = field(default_factory=dict)  # their last step is still open
    earned: float = 0.0  # the sum of all members' own rewards
    prize: float = 0.0  # the group reward in the latest record


@dataclass(slots=True, eq=False)
class _Member:
    group: _Group
    page: _Page
    row: int
    paid: float  # `group.earned` at its last decision
    group_return: float = 0.0


class _Leaver(NamedTuple):
    member: _Member
    terminals: AgentRows
    row: int


class _Note(NamedTuple):
    """Of one record."""

    moment: _Moment | None  # None if the whole group has truly ended
    slot: int
    reward: float  # for the step that led to it


class GroupCollector(Collector):
    """An agent learns from the rewards of all its group's members, plus the group's own.

    One that leaves while others play on bootstraps from them, at the group's next step. That is
    how it gets credit for what they earn later.
    """

    def __init__(self, horizon: int, info: Collection[str] = ()) -> None:
        super().__init__(horizon, info)
        self.group_returns: list[float] = []  # of each agent that was there at its group's end
        self._groups: dict[int, _Group] = {}
        self._members: dict[int, _Member] = {}
        self._left: dict[int, _Group] = {}
        self._notes: dict[int, _Note] = {}  # by row on the shelves
        self._unstored: list[list[_Note]] = []
        self._shape = 0, 0  # of a block's tables

    def add(self, records: Records, choice: Choice) -> list[Episode]:
        lost, (_, terminals, decisions) = records.lost.tolist(), records
        for agent in records.lost.tolist():
            lost += self._forget(agent)
        unknown = set(terminals.agent.tolist()) - self._members.keys()
        endings = self._take_endings(terminals)
        page = _Page(decisions.observation, choice.memory, choice.action, choice.next_memory)
        notes = [_Note(None, 0, 0.0)] * len(decisions.agent)
        prizes = decisions.group_reward.tolist()
        for group in self._take_decisions(decisions, page, unknown, lost):
            members = group.members.values()
            moment = _Moment([(x.page, x.row, x.page is page) for x in members])
            for slot, x in enumerate(members):
                if x.page is page:
                    notes[x.row] = _Note(moment, slot, group.earned - x.paid + prizes[x.row])
                    x.paid = group.earned
            endings += self._release(group, moment, terminals)
        for agent in self._left.keys() & decisions.agent.tolist():  # it is back, in another group
            del self._left.pop(agent).leavers[agent]
        ended, last_notes = _gathered(endings, terminals)
        self._unstored = [x for x in (last_notes, notes) if x]
        return super().add(Records(np.array(lost, np.int64), ended, decisions), choice)

    def take(self, size: int) -> Block:
        starts = [self._notes[row] for row in self._queue[:size]]
        ends = [self._notes[row] for row in self._successors[:size]]
        now = _numbered(note.moment for note in starts)
        after = _numbered(note.moment for note in ends) or _numbered([starts[0].moment])
        count, width = max(len(now), len(after)), max(len(x.members) for x in (*now, *after))
        count = self._shape[0] if count <= self._shape[0] else min(int(count * _GROWTH), size)
        self._shape = count, width = count, max(width, self._shape[1])
        place = [now[note.moment] * width + note.slot for note in starts]
        successor = [after.get(note.moment, 0) for note in ends]
        members, action = _table(now, self._shape, has_actions=True)
        following = _table(after, self._shape, has_actions=False)[0]
        indices = (np.array(x, np.int32)[:, None] for x in (place, successor))
        reward = np.array([note.reward for note in ends], np.float32)[:, None]
        groups = Groups(members, action, following, *indices)
        return super().take(size)._replace(reward=reward, groups=groups)

    def _store(self, batch: AgentRows, goes_on: np.ndarray) -> np.ndarray:
        rows = super()._store(batch, goes_on)
        self._notes.update(zip(rows.tolist(), self._unstored.pop(0), strict=True))
        return rows

    def _forget(self, agent: int) -> list[int]:
        """Returns the leavers that now have nobody to bootstrap from, and so are lost too."""
        if (member := self._members.pop(agent, None)) is None:
            return []
        del (group := member.group).members[agent]
        if group.members:
            return []
        del self._groups[group.key]
        for leaver in group.leavers:
            del self._left[leaver]
        return list(group.leavers)

    def _take_endings(self, terminals: AgentRows) -> list[tuple[_Leaver, _Note]]:
        """Returns the last steps of the groups that have ended as a whole."""
        touched, endings = {}, []
        for row, (agent, reward, prize) in enumerate(_rewards(terminals)):
            if member := self._members.pop(agent, None):
                self._left[agent] = touched[member.group.key] = group = member.group
                del group.members[agent]
                group.leavers[agent] = _Leaver(member, terminals, row)
                group.earned, group.prize = group.earned + reward, prize
                member.group_return += prize
        page = None
        for group in (group for group in touched.values() if not group.members):
            last = [x for x in group.leavers.values() if x.terminals is terminals]
            self.group_returns += [x.member.group_return for x in last]
            moment = None
            if cut := [x for x in last if terminals.interrupted[x.row]]:
                if page is None:
                    shape = len(terminals.agent), cut[0].member.page.memory.shape[1]
                    page = _Page(terminals.observation, np.zeros(shape, np.float32))
                for x in cut:
                    page.memory[x.row] = x.member.page.next_memory[x.member.row]
                moment = _Moment([(page, x.row, True) for x in cut])
            endings += self._release(group, moment, terminals)
            del self._groups[group.key]
        return endings

    def _take_decisions(
        self, decisions: AgentRows, page: _Page, ended: set[int], lost: list[int]
    ) -> Iterable[_Group]:
        """Returns the groups in which someone decides. Whoever has `ended` at once joins none."""
        touched, joining = {}, []
        marks = zip(decisions.group.tolist(), decisions.first.tolist(), strict=True)
        for row, ((agent, reward, prize), (key, first)) in enumerate(
            zip(_rewards(decisions), marks, strict=True)
        ):
            key = key if key and agent not in ended else -1 - agent  # a group of its own
            member = self._members.get(agent)
            if member and not first and member.group.key == key:
                touched[key] = group = member.group
                group.earned, group.prize = group.earned + reward, prize
                member.page, member.row = page, row
                member.group_return += prize
            else:
                lost += self._forget(agent)
                joining.append((agent, key, row, reward))
        for agent, key, row, reward in joining:  # the reward counts if it has only changed groups
            touched[key] = group = self._groups.setdefault(key, _Group(key))
            group.members[agent] = _Member(group, page, row, group.earned - reward)
            self._members[agent] = group.members[agent]
        return touched.values()

    def _release(
        self, group: _Group, moment: _Moment | None, terminals: AgentRows
    ) -> list[tuple[_Leaver, _Note]]:
        """Close the leavers' last steps, with what the group has earned up to `moment`."""
        endings = []
        for agent, x in group.leavers.items():
            del self._left[agent]
            prize = terminals.group_reward[x.row] if x.terminals is terminals else group.prize
            endings.append((x, _Note(moment, 0, group.earned - x.member.paid + float(prize))))
        group.leavers = {}
        return endings


def _rewards(rows: AgentRows) -> Iterable[tuple[int, float, float]]:
    return zip(rows.agent.tolist(), rows.reward.tolist(), rows.group_reward.tolist(), strict=True)


def _gathered(
    endings: list[tuple[_Leaver, _Note]], like: AgentRows
) -> tuple[AgentRows, list[_Note]]:
    """The leavers' terminal records as one batch. Those with a successor count as interrupted."""
    by_step: dict[int, list[tuple[_Leaver, _Note]]] = {}
    for ending in endings:
        by_step.setdefault(id(ending[0].terminals), []).append(ending)
    parts = [
        own[0][0].terminals.take(np.array([x.row for x, _ in own])) for own in by_step.values()
    ]
    notes = [note for own in by_step.values() for _, note in own]
    if not parts:
        return like.take(np.zeros(0, int)) if len(like.agent) else like, notes
    rows = jax.tree.map(lambda *x: np.concatenate(x), *parts)
    return rows._replace(interrupted=np.array([x.moment is not None for x in notes])), notes


def _numbered(moments: Iterable[_Moment | None]) -> dict[Any, int]:
    return {moment: n for n, moment in enumerate(dict.fromkeys(filter(None, moments)))}


def _table(
    moments: Iterable[_Moment], shape: tuple[int, int], has_actions: bool
) -> tuple[Members, Any]:
    starts: dict[_Page, int] = {}
    entries, total = [], 0
    for number, moment in enumerate(moments):
        for slot, (page, row, is_deciding) in enumerate(moment.members):
            if page not in starts:
                starts[page], total = total, total + len(page.memory)
            entries.append((number, slot, starts[page] + row, 1 + is_deciding))
    numbers, slots, rows, roles = np.array(entries).T
    index, role = np.zeros((2, *shape), int)
    index[numbers, slots], role[numbers, slots] = rows, roles
    pages = [(x.observation, x.memory, x.action if has_actions else None) for x in starts]
    observation, memory, action = jax.tree.map(lambda *x: np.concatenate(x)[index], *pages)
    return Members(observation, memory, role > 0, role > 1), action
