"""`train` and `resume`: from an agent, an environment and settings to a finished run."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from ..agents.agent import Agent
from ..agents.policy import Policy
from ..envs.lanes import CompiledLanes
from ..envs.make import is_compiled, is_unity, lanes_of, make_env
from ..utils.errors import MatineeError, unknown
from ..utils.settings import SWEEPABLE, check, hints
from . import machines
from .compiled_engine import CompiledEngine
from .config import build_run, describe_run
from .devices import resolve, size_compiled
from .engine import Engine
from .folder import read_config, refuse_taken
from .host_engine import HostEngine
from .logs import Row
from .migrations import as_run
from .opening import open_session
from .run_evaluation import evaluator_for_run
from .runtime import prepare_jax
from .settings import CHANGEABLE, RunSettings


@dataclass(frozen=True)
class Run:
    """A finished run, or one seed of it."""

    seed: int
    folder: Path | None
    metrics: list[Row] = dataclasses.field(repr=False)  # the rows of metrics.jsonl
    error: MatineeError | None  # why this seed stopped while the others went on
    _policy: Policy = dataclasses.field(repr=False)

    @property
    def policy(self) -> Policy:
        if self.error:
            raise self.error
        return self._policy

    @property
    def steps(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def eval_return(self) -> float | None:
        """The mean return of the final policy's evaluation."""
        return self.metrics[-1].get("eval_return") if self.metrics and not self.error else None


def train(
    agent: Agent,
    env: Any,
    steps: int | None = None,
    *,
    callback: Callable[[Row], Any] | None = None,
    **settings: Any,
) -> Any:
    """Train `agent` in `env`, which is a name, a function that makes one, or an instance.

    `settings` are the fields of `RunSettings`, and `callback` gets each row of metrics.
    Returns a `Run`, or with `seeds` or `sweep` a list of them.
    """
    if not isinstance(agent, Agent):
        raise MatineeError(f"The agent should be like PPO() or SAC(), not {agent!r}.")
    if misplaced := sorted(settings.keys() & hints(type(agent))):
        name = type(agent).__name__
        raise MatineeError(f"{misplaced[0]} is a setting of the agent: {name}({misplaced[0]}=...).")
    return launch(agent, env, RunSettings(steps=steps, **settings), callback)


def resume(
    folder: str | Path,
    steps: int | None = None,
    *,
    agent: Any = None,
    callback: Callable[[Row], Any] | None = None,
    **changes: Any,
) -> Any:
    """Continue a run from its latest checkpoint, to `steps` in all if that is given.

    Pass `agent` or `env` again where the run's own was code. `changes` may also set intervals,
    evaluation, `drop_nonfinite` and devices.
    """
    for name in changes:
        if name not in CHANGEABLE:
            raise MatineeError(
                f"{name} cannot change when a run resumes, only {', '.join(CHANGEABLE)}. "
                "To change more, start a new run with init_from."
            )
    changes |= {"out": folder} | ({} if steps is None else {"steps": steps})
    parts = build_run(as_run(read_config(Path(folder))) | changes, agent)
    return launch(*parts, callback, resuming=True, keep="devices" in changes)


def launch(
    agent: Agent,
    env: Any,
    settings: RunSettings,
    callback: Callable[[Row], Any] | None = None,
    resuming: bool = False,
    keep: bool = True,
) -> Any:
    """Run to the end. Unless told to `keep` it, a device count that is too high is chosen anew."""
    _check_sweep(agent, settings)
    if settings.out and not resuming:
        refuse_taken(settings.out, settings.force)
        if settings.init_from and settings.init_from.resolve().is_relative_to(
            settings.out.resolve()
        ):
            raise MatineeError("A run cannot replace the one that it starts from. Change out.")
    if settings.eval_every and settings.eval_env is None and lanes_of(env):
        raise MatineeError(
            "Evaluation during training needs environments of its own. "
            "Give eval_env, or a function that makes the environment instead of an instance."
        )
    machines.join(settings)
    prepare_jax(settings.devices)
    if not keep and (settings.devices or 0) > jax.device_count():
        settings = dataclasses.replace(settings, devices=None)
    with contextlib.ExitStack() as stack, machines.ending_on_loss(settings):
        if jax.process_count() > 1:
            settings = _agree_on_run(agent, env, settings)
        engine = _make_engine(agent, env, settings, stack)
        make_evaluator = functools.partial(evaluator_for_run, engine, env)
        session = open_session(engine, env, make_evaluator, callback, resuming, stack)
        session.run()
        runs = [
            Run(settings.seed + i, book.folder, book.rows, book.error, Policy(engine.model(i)))
            for i, book in enumerate(session.ledgers)
        ]
    return runs if settings.seeds else runs[0]


def _agree_on_run(agent: Agent, env: Any, settings: RunSettings) -> RunSettings:
    """The settings with the first machine's folder, whose name may hold the time."""
    machines.refuse_seeds(settings)
    if is_unity(env):
        raise MatineeError("Unity games train on one machine. Set num_processes to 1.")
    out = settings.out and str(settings.out)
    outs, configs = zip(*machines.gather((out, describe_run(agent, env, settings))), strict=True)
    for name in configs[0]:
        if any(config.get(name) != configs[0][name] for config in configs):
            raise MatineeError(
                f"The {len(configs)} processes that were started together differ in {name}. "
                "For separate runs, set num_processes to 1."
            )
    return dataclasses.replace(settings, out=outs[0])


def _make_engine(
    agent: Agent, env: Any, settings: RunSettings, stack: contextlib.ExitStack
) -> Engine:
    if is_unity(env):
        from .unity import unity_engine

        return unity_engine(agent, env, settings, stack)
    runs, processes = settings.seeds or 1, jax.process_count()
    num_envs = settings.num_envs or agent.default_envs
    if num_envs % processes and not (lanes_of(env) or is_compiled(env)):
        raise MatineeError(f"{num_envs} environments cannot be shared by {processes} processes.")
    is_open = not settings.num_envs and (lanes_of(env) or is_compiled(env))
    lanes = make_env(env, None if is_open else num_envs * runs // processes, **settings.for_env)
    stack.callback(lanes.close)
    if is_unity(lanes):
        raise MatineeError('Give a Unity game as "unity:PATH" or an instance, not a function.')
    if isinstance(lanes, CompiledLanes):
        agent, settings, num_envs = size_compiled(agent, lanes, settings)
        agent, settings, placement = resolve(agent, lanes.spec, settings, num_envs)
        return CompiledEngine(agent, lanes, settings, placement)
    num_envs, left_over = divmod(lanes.num_envs * processes, runs)
    if left_over or settings.num_envs not in (None, num_envs):
        raise MatineeError(
            f"There are {lanes.num_envs} environments here, which is not "
            f"{settings.num_envs or 'the same number'} for each of {runs} runs."
        )
    agent, settings, placement = resolve(agent, lanes.spec, settings, num_envs)
    return HostEngine(agent, lanes, settings, placement)


def _check_sweep(agent: Agent, settings: RunSettings) -> None:
    numeric = [
        n
        for n, hint in hints(type(agent)).items()
        if SWEEPABLE in getattr(hint, "__metadata__", ())
    ]
    for name, values in settings.sweep.items():
        if name not in numeric:
            raise unknown("setting to sweep", name, numeric)
        if name == "learning_rate" and agent.optimizer is not None:
            raise MatineeError("An optimizer of your own has its own learning rate to sweep.")
        for value in values:
            check(name, value, hints(type(agent))[name])
