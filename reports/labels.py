"""Names for groups: from the settings that tell them apart, or from the user's labels."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..utils.errors import MatineeError, unknown
from ..utils.paths import Place
from ..utils.settings import check
from .groups import Environments, Group, differing, group_runs, split
from .runs import Record
from .text import as_text

type Labels = Mapping[Place, str] | Mapping[str, str]


def compare(runs: Sequence[Record], labels: Labels | None = None) -> Environments:
    """The labelled groups of each environment.

    A key of `labels` is the name of an environment or a group, or else a folder of runs.
    """
    checked = check("labels", {} if labels is None else labels, dict[str | Path, str])
    given = {as_text(old): as_text(new) for old, new in checked.items()}
    if not all(map(str.strip, [*given, *given.values()])):
        raise MatineeError("A label and the name that it replaces must not be empty.")
    plain = _named(group_runs(runs, {}))
    names = {*plain, *(group.label for groups in plain.values() for group in groups)}
    folders = {_place(old): new for old, new in checked.items() if as_text(old) not in names}
    families = {run: as_text(folders[x]) for run in runs if (x := _nearest(run, folders))}
    environments = _named(group_runs(runs, families))

    shown = {*environments, *(group.label for own in environments.values() for group in own)}
    places = {place for run in runs for place in _places(run)}
    for old in checked:
        if as_text(old) not in shown and (as_text(old) in names or _place(old) not in places):
            raise unknown("environment, group or folder to label", as_text(old), shown)
    for groups in environments.values() if given else ():
        for group in groups:
            group.label = given.get(group.label, group.label)
        _refuse_twins([group.label for group in groups], f"groups of {groups[0].environment}")
    titles = [given.get(name, name) for name in environments]
    _refuse_twins(titles, "environments")
    return dict(zip(titles, environments.values(), strict=True))


def _named(environments: Environments) -> Environments:
    groups = [group for own in environments.values() for group in own]
    families = split(groups, lambda group: group.family or _agent_name(group, groups))
    derived = _depending_on_task(environments)
    for family, own in families.items():
        _name_family(own, family, derived)
    return environments


def _agent_name(group: Group, groups: Sequence[Group]) -> str:
    """A class goes by its name alone, unless another module has one of that name."""
    agent = group.settings["agent"]
    name = agent.partition(":")[2] or agent.upper()
    namesakes = {x.settings["agent"] for x in groups if x.settings["agent"].endswith(f":{name}")}
    return name if len(namesakes) <= 1 else agent


def _depending_on_task(environments: Environments) -> set[str]:
    """The settings with other values in other tasks, as a default has that follows a varied one."""
    names = {name for own in environments.values() for group in own for name in group.settings}
    values = {
        x: [{g.settings.get(x) for g in own} - {None} for own in environments.values()]
        for x in names
    }
    return {x for x, own in values.items() if len(set().union(*own)) > max(map(len, own))}


def _name_family(groups: list[Group], family: str, derived: set[str]) -> None:
    """Use a setting only if it tells more groups apart, and the same ones in every environment."""
    parts = split(groups, lambda group: group.environment).values()

    def label(group: Group, names: list[str]) -> str:
        pairs = (f"{name}={group.settings[name]}" for name in names if name in group.settings)
        return ", ".join([family, *pairs])

    def told_apart(names: list[str]) -> int:
        return len({(group.environment, label(group, names)) for group in groups})

    varied = dict.fromkeys(name for part in parts for name in differing(part))
    gridded = {name for group in groups for run in group.runs for name in run.gridded}
    used: list[str] = []
    for name in sorted(varied, key=lambda name: (name not in gridded, name in derived)):
        if told_apart([*used, name]) > told_apart(used):
            used.append(name)
    for group in groups:
        group.label = label(group, used)


def _place(folder: Place) -> Path:
    return Path(os.path.abspath(os.path.expanduser(folder)))


def _places(run: Record) -> list[Path]:
    """Its folder and those above it, nearest first: as it was found, and with links followed."""
    return [x for path in (_place(run.folder), run.folder.resolve()) for x in (path, *path.parents)]


def _nearest(run: Record, folders: Mapping[Path, str]) -> Path | None:
    return next((place for place in _places(run) if place in folders), None) if folders else None


def _refuse_twins(names: list[str], kind: str) -> None:
    for name, same in split(names, lambda name: name).items():
        if len(same) > 1:
            raise MatineeError(f"The labels would name several {kind} {name!r}. Give each its own.")
