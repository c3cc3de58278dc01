"""The run folder: what it holds, which of that is the run's own, and replacing a run."""

import functools
import importlib.metadata
import json
import platform
import re
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..utils.errors import MatineeError
from ..utils.yaml_files import read_yaml
from . import events, files, saves
from .grids import arms_of, grid_in
from .lock import LEASE, LOCK

CONFIG, METRICS, VERSIONS, FAILURE = "config.yaml", "metrics.jsonl", "versions.json", "error.txt"
CHECKPOINTS, BEST, UNDONE = "checkpoints", "best", "metrics-undone.jsonl"
# Where a run saves until it has replaced the one before it.
INCOMING = ".draft-run"
_FILES = CONFIG, METRICS, UNDONE, FAILURE, VERSIONS
_NOT_POLICIES = "", "..", *_FILES, CHECKPOINTS, BEST, INCOMING, LOCK, LEASE
LEARNS, FROZEN = "learns", "frozen"
LEARN_CONFIG = "configuration.yaml"
_LIBRARIES = (
    "matinee jax jaxlib flax optax chex numpy orbax-checkpoint gymnasium gymnax brax playground "
    "mujoco dm_control envpool ale-py craftax jumanji navix"
)


def new_folder(*words: str) -> Path:
    """A path under runs/ that Windows allows, and that no run of the same second gets."""
    words = *words, time.strftime("%Y%m%d-%H%M%S"), secrets.token_hex(3)
    return Path("runs", re.sub(r"[^\w.]+", "-", "-".join(words), flags=re.ASCII)[-100:].strip("-."))


def seed_folder(folder: Path, seed: int) -> Path:
    return folder / f"seed-{seed}"


def seed_folders(folder: Path) -> list[Path]:
    """The seeds' runs within `folder`. A link leads to a run that is not this folder's."""
    named = [path for path in files.entries(folder) if re.fullmatch("seed-[0-9]+", path.name)]
    return [path for path in named if starts(path) and not path.is_symlink()]


def policy_folder(folder: Path, name: str) -> Path:
    if not isinstance(name, str) or Path(name).name != name or name.casefold() in _NOT_POLICIES:
        raise MatineeError(f"The behaviour's name {name!r} cannot name a folder. Change it.")
    return folder / name


def policy_roles(config: Mapping[str, Any]) -> dict[str, str]:
    """Whether each policy `LEARNS` or is `FROZEN`. It is empty for a run of one policy."""
    roles = config["agent"] if isinstance(config["agent"], dict) else {}
    return roles if all(role in (LEARNS, FROZEN) for role in roles.values()) else {}


def member_folders(folder: Path) -> list[Path]:
    """The seeds, policies or arms that its config.yaml counts. Others were trained on their own."""
    with suppress(MatineeError, LookupError, TypeError):
        if grid := grid_in(config := read_config(folder)):
            return runs_within([folder / arm.name for arm in arms_of(grid)])
        seeds = range(config["seed"], config["seed"] + (config["seeds"] or 0))
        policies = [policy_folder(folder, name) for name in policy_roles(config)]
        found = [path for path in seed_folders(folder) if int(path.name[5:]) in seeds]
        return found + [path for path in policies if starts(path) and not path.is_symlink()]
    return []


def runs_within(folders: list[Path]) -> list[Path]:
    """Those of the folders that hold a run, each followed by its members."""
    runs = [path for path in folders if starts(path) and not path.is_symlink()]
    return [path for run in runs for path in (run, *member_folders(run))]


def whole_run(folder: Path) -> Path | None:
    """The run of several policies that `folder` is one of, if any."""
    with suppress(MatineeError):
        parent, name = (place := folder.resolve()).parent, place.name
        return parent if name in policy_roles(read_config(parent)) else None
    return None


def learn_folder(folder: Path) -> Path | None:
    """The results of `matinee learn` that `folder` is, or is a behaviour of, if any."""
    if (folder / LEARN_CONFIG).is_file() and not (folder / CONFIG).exists():
        return folder
    with suppress(MatineeError, LookupError, TypeError):
        place = folder.resolve()
        is_behavior = read_config(place)["env_args"]["behaviors"] == [place.name]
        return place.parent if is_behavior and (place.parent / LEARN_CONFIG).is_file() else None
    return None


def read_config(folder: Path) -> dict[str, Any]:
    if not (files.exists(folder / CONFIG) and (folder / CONFIG).is_file()):
        problem = f"has no {CONFIG}" if folder.is_dir() else "is not a folder"
        inside = [str(path.parent) for path in sorted(folder.glob(f"*/{CONFIG}"))[:3]]
        hint = f" Did you mean {' or '.join(inside)}?" if inside else ""
        raise MatineeError(f"There is no run at {folder}: it {problem}.{hint}")
    if not {"agent", "env"} <= (config := read_yaml(folder / CONFIG)).keys():
        raise MatineeError(f"The run at {folder} is damaged: its {CONFIG} lacks agent or env.")
    return config


def starts(folder: Path) -> list[dict[str, Any]]:
    """What `record_start` wrote here. It tells a run from files that only share its names."""
    try:
        found = json.loads((folder / VERSIONS).read_bytes())
        return found if all("matinee" in {**start} for start in found[:]) else []
    except OSError, ValueError, LookupError, TypeError, RecursionError:
        return []


def record_start(folder: Path, facts: Mapping[str, Any], is_first: bool) -> None:
    """Add these facts of a start of the run, with the versions that it runs on."""
    earlier = [] if is_first else starts(folder)
    files.write_text(folder / VERSIONS, json.dumps([*earlier, {**facts, **_versions()}], indent=1))


def note_saved(folder: Path) -> None:
    if found := starts(folder):
        found[-1]["saved"] = True
        files.write_text(folder / VERSIONS, json.dumps(found, indent=1))


def refuse_taken(folder: Path, force: bool) -> bool:
    """Whether `folder` holds a run, which takes `force`. Others' files are never overwritten."""
    found = [x for name in (CHECKPOINTS, BEST) for x in saves.numbered(folder / name).values()]
    found += [path for path in files.entries(folder) if path.name in _FILES]
    if not (found := found + seed_folders(folder)):
        return False
    if not starts(folder):
        raise MatineeError(
            f"{folder} holds {found[0].name}, which a run would overwrite. Choose another folder."
        )
    if found == [folder / VERSIONS]:  # a start that was killed before it got any further
        return False
    if not force:
        raise MatineeError(
            f"{folder} already holds a run. Continue it with `matinee resume`, replace it with "
            "--force (force=True in Python), or choose another folder."
        )
    return True


def refuse_link_to_run(path: Path) -> None:
    """`path` is a seed's folder, or one for checkpoints, that is about to be written to."""
    if not path.is_symlink():
        return
    target = path.resolve()
    run = target.parent if target.name in (CHECKPOINTS, BEST) else target
    if starts(run) and run != path.parent.resolve():
        raise MatineeError(
            f"{path} is a link to the run at {run}, which is never written to from here. "
            "Remove the link, or choose another folder."
        )


def refuse_run_file(path: Path) -> None:
    """Keep an output, such as an exported policy, from taking the place of a part of some run."""
    place = path.parent.resolve() / path.name
    for folder in filter(starts, place.parents):
        first, *rest = (part.casefold() for part in place.relative_to(folder).parts)
        is_saved = first in (CHECKPOINTS, BEST) and "".join(rest[:1] or ["0"]).isdecimal()
        if is_saved or first in (*_FILES, LOCK, LEASE) or events.is_named_so(first):
            raise MatineeError(f"{path} belongs to the run at {folder}. Choose another name.")


def tidy(folder: Path) -> None:
    """Remove what was left half done. The caller holds the lock."""
    files.remove_tree(folder / INCOMING)
    files.remove_dead_drafts(folder)


def replace_run(folder: Path) -> None:
    """Put the incoming checkpoints in place of the run's own files, all but its versions.

    Cut short, this leaves a policy to load, but no mixture of two runs to resume.
    """
    files.remove(folder / CONFIG)
    for name in (CHECKPOINTS, BEST):
        kept, incoming = folder / name, folder / INCOMING / name
        if kept.is_symlink():
            files.remove(kept)
        old, new = saves.saved_steps(kept), saves.saved_steps(incoming)
        for number in new:
            saves.put(incoming / str(number), kept / str(number))
        saves.discard(kept, sorted({*old} - {*new}), in_the_way=True)
        saves.remove_unfinished(kept)
    for path in (*events.own_files(folder), folder / METRICS, folder / UNDONE, folder / FAILURE):
        files.remove(path)
    tidy(folder)


def remove_run(folder: Path) -> None:
    """The run's own files, and nothing else."""
    replace_run(folder)
    files.remove(folder / VERSIONS)


@functools.cache
def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version(), "matinee": None}
    for name in _LIBRARIES.split():
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
