"""Training a grid: check all of its programs, and then launch them one after another."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from ...agents.agent import Agent
from ...envs.adapters import MakesGame
from ...envs.source import source_of
from ...storage.grids import grid_in
from ...storage.logs import Row
from ...storage.migrations import as_run
from ...storage.record import code_in, same_code
from ...storage.replacement import Replacement
from ...utils.errors import MatineeError
from ..config import build_run, describe_run, describe_settings
from ..hardware import machines
from ..hardware.runtime import prepare_jax
from ..members import arms_in
from ..result import MultiPolicyRun, Result, Run, Watch, keep_interrupted
from ..settings import RunSettings, with_changes
from .grid_folder import GridFolder
from .grid_plan import Plan, as_program, naming, plan_grid, takes_base_agent
from .grid_resuming import Job, jobs_left
from .lanes import rehearse_lanes
from .launch import Agents, Whole, launch


def train_grid(
    agent: Agents,
    env: Any,
    settings: RunSettings,
    callback: Callable[[Row], Any] | None = None,
    watch: Watch | None = None,
) -> list[Run]:
    """The runs of each arm in turn, seed by seed."""
    if not isinstance(agent, Agent):
        raise MatineeError("A grid takes one agent, not a mapping of several policies.")
    plan = plan_grid(agent, env, settings)
    jobs = [Job(as_program(arms, setups, setups[0])) for arms, setups in plan.programs]
    with contextlib.ExitStack() as stack:
        if folder := _folder(agent, env, settings, plan, stack):
            first = [setup.settings.out for setup in plan.programs[0][1]]
            folder.claim(settings.force, [*filter(None, first)])
        return _run_all(jobs, plan, settings, folder, callback, watch)


def resume_grid(
    out: Path,
    stored: Mapping[str, Any],
    agent: Any,
    changes: Mapping[str, Any],
    callback: Callable[[Row], Any] | None,
    watch: Watch | None,
) -> list[Run]:
    """Continue the programs that had begun, and start the others."""
    grid, again = grid_in(stored), RunSettings(grid=changes.get("grid") or {}).grid
    if varied := sorted(changes.keys() & {name.partition(".")[0] for name in grid}):
        raise MatineeError(f"{varied[0]} differs between this grid's arms, so it cannot change.")
    config = with_changes(as_run(stored), changes) | {"grid": {**grid, **again}, "out": out}
    agent, env, settings = build_run(config, agent)
    if other := [x for x in again if len(again[x]) != len(grid.get(x, ()))]:
        raise _other_grid(other[0])
    plan = plan_grid(agent, env, settings, named_by=grid)
    for name in again:
        if not all(map(_is_same, plan.recorded[name], grid[name], strict=True)):
            raise _other_grid(name)
    with contextlib.ExitStack() as stack:
        folder = _folder(agent, env, settings, plan._replace(recorded=grid), stack)
        jobs = [job for program in plan.programs for job in jobs_left(*program, changes)]
        return _run_all(jobs, plan, settings, folder, callback, watch)


def _run_all(
    jobs: Sequence[Job | Run],
    plan: Plan,
    settings: RunSettings,
    folder: GridFolder | None,
    callback: Callable[[Row], Any] | None,
    watch: Watch | None,
) -> list[Run]:
    _check([job for job in jobs if isinstance(job, Job)], settings)
    whole = Whole(None, Replacement(), bool)
    if folder:
        whole = Whole(settings.out, folder.replacement, folder.record)
    runs: list[Run] = []

    def in_order() -> list[Run]:
        values = [arm.values for arm in plan.arms]
        return sorted(runs, key=lambda run: values.index(run.arm))

    try:
        for job in jobs:
            if isinstance(job, Run):
                runs.append(job)
            else:
                runs += _as_list(launch(*job.setup, callback, job.resumed, watch, whole))
        if all(run.error for run in runs):
            raise MatineeError(f"Every run of the grid has failed. {runs[0].error}")
    except BaseException as error:
        if runs := runs + _as_list(vars(error).get("run", [])):
            keep_interrupted(in_order(), error, is_saved=bool(folder))
        raise
    return in_order()


def _check(jobs: list[Job], settings: RunSettings) -> None:
    """A mistake in the last arm should not wait for the others to train."""
    machines.join(settings)
    prepare_jax(settings.devices)
    if jax.process_count() > 1:
        machines.refuse_seeds(settings)
    for (agent, env, own), resumed in jobs[1:]:  # the first is about to be opened anyway
        if not (resumed or own.self_play) and (source := source_of(env)).kind != "agents":
            names = " or ".join(arm.name for arm in arms_in(own)[:3])
            with naming(names), contextlib.suppress(MakesGame):
                rehearse_lanes(agent, source, own)


def _folder(
    agent: Agent, env: Any, settings: RunSettings, plan: Plan, stack: contextlib.ExitStack
) -> GridFolder | None:
    if not (out := settings.out):
        return None
    starts = [setup.settings.init_from for setup in plan.setups if setup.settings.force]
    if any(start and start.resolve().is_relative_to(out.resolve()) for start in starts):
        raise MatineeError("A grid cannot replace the run that it starts from. Change out.")
    env = None if "env" in plan.recorded else env
    config = describe_run(agent, env, settings)
    if not takes_base_agent(plan.recorded):
        config = {"agent": None, **describe_settings(env, settings)}  # each arm has a whole agent
    arms = [out / arm.name for arm in plan.arms]
    return GridFolder(out, config | {"grid": plan.recorded}, arms, stack)


def _as_list(result: Result) -> list[Run]:
    if isinstance(result, MultiPolicyRun):
        return [*result.runs.values()]
    return result if isinstance(result, list) else [result]


def _is_same(given: Any, stored: Any) -> bool:
    return same_code(given, stored) if code_in(stored) else given == stored


def _other_grid(name: str) -> MatineeError:
    return MatineeError(
        f"The values of {name} are not those that this grid began with, and cannot change when it "
        "resumes. Train further arms into another folder, and give both to `matinee report`."
    )
