"""`train` and `resume`: from an agent, an environment and settings to a finished run."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from ..agents.agent import Agent
from ..agents.policy import Policy
from ..envs.lanes import CompiledLanes
from ..envs.make import is_compiled, is_unity, lanes_of, make_env
from ..utils.errors import MatineeError, unknown
from ..utils.paths import Place, local_path
from ..utils.settings import SWEEPABLE, check, hints
from ..utils.specs import EnvSpec
from . import machines, trust
from .compiled_engine import CompiledEngine
from .config import build_run, describe_run, fingerprints_of
from .devices import resolve, size_compiled
from .engine import Engine
from .folder import read_config, refuse_taken
from .host_engine import HostEngine
from .initial_weights import with_network_of
from .interrupts import exit_as_error, within_seconds
from .loading import trained_spec
from .logs import Row
from .migrations import as_run
from .opening import open_session
from .run_evaluation import evaluator_for_run
from .runtime import prepare_jax
from .session import Session
from .settings import CHANGEABLE, UNRECORDED, RunSettings, with_changes

_SECONDS_TO_CLOSE = 8


@dataclass(frozen=True)
class Run:
    """A finished run, or one seed of it."""

    seed: int
    folder: Path | None
    metrics: list[Row] = dataclasses.field(repr=False)  # the rows of metrics.jsonl
    error: MatineeError | None  # why this seed stopped while the others went on
    late_errors: tuple[Exception, ...]  # what failed after training, such as the last evaluation
    _policy: Policy | None = dataclasses.field(repr=False)

    @property
    def policy(self) -> Policy:
        if self._policy is None:
            raise self.error or MatineeError("This seed has diverged, and has no policy.")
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
    Returns a `Run`, or with `seeds` or `sweep` a list of them. An exception that ends training
    early has that result, as far as it got, as its attribute `run`.
    """
    if not isinstance(agent, Agent):
        raise MatineeError(f"The agent should be like PPO() or SAC(), not {agent!r}.")
    if misplaced := sorted(settings.keys() & hints(type(agent))):
        name = type(agent).__name__
        raise MatineeError(f"{misplaced[0]} is a setting of the agent: {name}({misplaced[0]}=...).")
    return launch(agent, env, RunSettings(steps=steps, **settings), callback)


def resume(
    folder: Place,
    steps: int | None = None,
    *,
    agent: Any = None,
    callback: Callable[[Row], Any] | None = None,
    **changes: Any,
) -> Any:
    """Continue a run from its latest checkpoint, to `steps` in all if that is given.

    Pass `agent` or `env` again where the run's own was code. `changes` may also set intervals,
    evaluation, `drop_nonfinite` and devices. `env_args` are merged into the recorded ones.
    """
    for name in changes:
        if name not in CHANGEABLE:
            raise MatineeError(
                f"{name} cannot change when a run resumes, only {', '.join(CHANGEABLE)}. "
                "To change more, start a new run with init_from."
            )
    folder = local_path(folder)
    stored = {name: x for name, x in read_config(folder).items() if name not in UNRECORDED}
    trust.refuse_foreign_code(folder, stored, {*trust.ENVIRONMENTS} - changes.keys())
    changes |= {"out": folder} | ({} if steps is None else {"steps": steps})
    config = as_run(stored | ({"env": changes["env"]} if "env" in changes else {}))
    parts = build_run(with_changes(config, changes), agent)
    trained, keep = trained_spec(folder, stored), "devices" in changes
    return launch(*parts, callback, resuming=True, keep=keep, trained=trained)


def launch(
    agent: Agent,
    env: Any,
    settings: RunSettings,
    callback: Callable[[Row], Any] | None = None,
    resuming: bool = False,
    keep: bool = True,
    trained: EnvSpec | None = None,
) -> Any:
    """Run to the end. Unless told to `keep` it, a device count that is too high is chosen anew.

    `trained` is the spec with which a resumed run has been trained so far.
    """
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
    fingerprints = fingerprints_of(agent, env, settings)  # before any of that code has run
    if settings.init_from and not resuming:
        agent = with_network_of(settings.init_from, agent)
    results: list[Any] = []
    with (
        _with_results(results, is_saved=bool(settings.out)),
        contextlib.ExitStack() as stack,
        machines.ending_on_loss(settings),
    ):
        if jax.process_count() > 1:
            settings = _agree_on_run(agent, env, settings)
        simulator = contextlib.ExitStack()
        stack.push(functools.partial(_close, simulator))
        with exit_as_error():
            engine = _make_engine(agent, env, settings, trained, simulator)
        if not resuming:
            agent.refuse_idle_settings(engine.spec)
        evaluator = functools.partial(evaluator_for_run, engine, env)
        session = open_session(
            engine, env, evaluator, callback, resuming, stack, fingerprints=fingerprints
        )
        session.close_simulator = simulator.close
        try:
            session.run()
        except BaseException:
            with contextlib.suppress(Exception):  # the arrays may have been lost with a device
                results += [_result(session)] if session.clock.step else []
            raise
        with session.after_training("closing its environments and files"):
            stack.close()
    return _result(session)


def _close(simulator: contextlib.ExitStack, ending: type | None, *_: Any) -> None:
    with exit_as_error():
        if ending in (KeyboardInterrupt, SystemExit):  # whoever stopped the run is waiting
            within_seconds(_SECONDS_TO_CLOSE, simulator.close)
        else:
            simulator.close()


def _result(session: Session) -> Any:
    engine, late = session.engine, tuple(session.late_errors)
    runs = [
        Run(
            *(engine.settings.seed + index, ledger.folder, ledger.rows, ledger.error, late),
            Policy(engine.model(index)) if ledger.is_sound else None,
        )
        for index, ledger in enumerate(session.ledgers)
    ]
    return runs if engine.settings.seeds else runs[0]


@contextlib.contextmanager
def _with_results(results: list[Any], is_saved: bool) -> Iterator[None]:
    """Whichever exception leaves this block carries the result, if there is one by then."""
    try:
        yield
    except BaseException as error:
        for result in results:
            vars(error)["run"] = result
            if not is_saved:
                error.add_note("The run so far, with its policy, is this error's attribute `run`.")
        raise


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
    agent: Agent,
    env: Any,
    settings: RunSettings,
    trained: EnvSpec | None,
    stack: contextlib.ExitStack,
) -> Engine:
    if is_unity(env):
        from .unity import unity_engine

        return unity_engine(agent, env, settings, stack)
    runs, processes = settings.seeds or 1, jax.process_count()
    num_envs = settings.num_envs or agent.default_envs
    if num_envs % processes and not (lanes_of(env) or is_compiled(env)):
        raise MatineeError(f"{num_envs} environments cannot be shared by {processes} processes.")
    is_open = not settings.num_envs and (lanes_of(env) or is_compiled(env))
    count = None if is_open else num_envs * runs // processes
    lanes = make_env(env, count, trained=trained, **settings.for_env)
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
