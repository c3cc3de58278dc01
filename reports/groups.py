"""Runs sorted into environments and, within each, into groups that differ only in seed."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..storage.record import FINGERPRINTS, HISTORY, code_in
from .runs import EVALUATION, TRAINING, Record
from .text import as_text

# Code that is known by such a name alone may have been any task.
_NAMELESS = re.compile(r"functools:partial|<lambda>|<locals>|^gymnasium\.(wrappers|vector)")

# These say how a run was started or recorded, not what it learned from.
_INCIDENTAL = (
    *("seed", "seeds", "sweep", "grid", "devices", "workers", "replay_on"),
    *("log_every", "eval_every", "eval_episodes", "eval_sums"),
    *("checkpoint_every", "keep_checkpoints"),
)


@dataclass(eq=False)
class Group:
    environment: str
    family: str  # the label of the folder that its runs lie in, if that has one
    settings: dict[str, str]
    runs: list[Record]
    label: str = ""

    def scores(self, name: str) -> np.ndarray:
        """[runs]: the final values of a logged figure, of the runs that ended well with one."""
        scores = np.array([run.score(name) for run in self.runs if run.has_final_policy])
        return scores[np.isfinite(scores)]


type Environments = dict[str, list[Group]]


def group_runs(runs: Sequence[Record], families: Mapping[Record, str]) -> Environments:
    """The groups of each environment, as yet unlabelled. Runs of two families share no group."""
    return {name: _groups(name, own, families) for name, own in split(runs, _environment).items()}


def usual_score(groups: Sequence[Group]) -> str:
    """The evaluation return, unless more groups have a training return."""
    return max(EVALUATION, TRAINING, key=lambda name: sum(x.scores(name).size > 0 for x in groups))


def differing(groups: Sequence[Group]) -> list[str]:
    """The settings that have several values, or that only some groups of one agent have."""
    names = dict.fromkeys(name for group in groups for name in group.settings)
    agents = split(groups, lambda group: group.settings["agent"]).values()
    return [
        name
        for name in names
        if len({group.settings[name] for group in groups if name in group.settings}) > 1
        or any(len({name in group.settings for group in own}) > 1 for own in agents)
    ]


def varied_settings(environments: Environments) -> list[str]:
    """The settings that differ anywhere, less those that tables have a column for anyway."""
    names = differing([group for groups in environments.values() for group in groups])
    return [name for name in names if name not in ("agent", "env", "folder")]


def _environment(run: Record) -> str:
    env = run.config.get("env")
    if mark := run.config[FINGERPRINTS].get("env"):
        return as_text(mark)
    if _NAMELESS.search(code_in(env)):  # format 1 says no more of it
        return as_text(
            f"{code_in(env)} in {run.folder.parent if run.shares_program else run.folder}"
        )
    return as_text(env)


def _groups(environment: str, runs: list[Record], families: Mapping[Record, str]) -> list[Group]:
    groups = []
    alike = split(runs, lambda run: (families.get(run, ""), frozenset(_settings(run).items())))
    for (family, _), same in alike.items():
        parts = _without_repeats(same)
        for folder, part in parts.items():
            settings = _settings(part[0]) | ({"folder": as_text(folder)} if len(parts) > 1 else {})
            groups.append(Group(environment, family, settings, sorted(part, key=lambda x: x.seed)))
    agents = split(groups, lambda group: group.settings["agent"])
    return [group for own in agents.values() for group in own]


def _settings(run: Record) -> dict[str, str]:
    ignored = {*_INCIDENTAL} - run.gridded
    own = {as_text(name): as_text(x) for name, x in run.settings.items() if name not in ignored}
    settings = {"agent": ""} | own
    marks = run.config[FINGERPRINTS]
    settings |= {as_text(name): as_text(mark) for name, mark in marks.items() if name != "agent"}
    if "agent" in marks:
        settings["agent_code"] = as_text(marks["agent"])
    if resumes := list(filter(None, map(_resume, run.config[HISTORY]))):
        settings["resumed"] = "; ".join(resumes)
    return settings


def _resume(entry: Mapping[str, Any]) -> str:
    """What the run had until this resume, if that makes it another run than an unbroken one."""
    earlier = {name: x for name, x in entry.get("was", {}).items() if name not in _INCIDENTAL}
    return f"{as_text(earlier)} until step {entry['step']}" if earlier else ""


def _without_repeats(runs: list[Record]) -> dict[Any, list[Record]]:
    """A seed that comes twice means a rerun or changed code, so folders tell such runs apart."""

    def repeats(part: list[Record]) -> bool:
        return len({run.seed for run in part}) < len(part)

    if not repeats(runs):
        return {None: runs}
    parts: dict[Any, list[Record]] = {}
    for parent, part in split(runs, lambda run: run.folder.parent).items():
        parts |= split(part, lambda run: run.folder) if repeats(part) else {parent: part}
    return parts


def split[T](items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    parts: dict[Any, list[T]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return parts
