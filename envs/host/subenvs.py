"""The single environments within Gymnasium's `SyncVectorEnv` and `AsyncVectorEnv`.

Gymnasium casts what they return while it batches it, so that a NaN becomes a termination and 0.5
becomes category 0. For the length of one call, we stand between the vector and them.
"""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.async_vector_env import AsyncState
from gymnasium.vector.utils import batch_space, create_empty_array, iterate

from ...utils.errors import MatineeError
from ...utils.specs import Leaf, Real, Shape, Tree, join, map_leaves
from ...utils.values import as_given, breach, describe, narrow, numbers
from ..common.results import PLAIN_FLAGS, PLAIN_REWARDS, read_info, read_reset, read_step
from ..common.spaces import from_space
from .limits import own_limit
from .parameters import attribute_names, unknown_parameter
from .precision import Precision
from .processes import descendants, kill
from .vector_info import ready_to_batch


def refuse_shared(envs: list[Any]) -> None:
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
        raise MatineeError(
            "Several lanes hold the same environment object. The function must make a new "
            "environment each time it is called; `lambda: env` in a loop gives the last one only."
        )


class SubEnvs:
    def __init__(self, vector: Any, info: Mapping[str, Shape], watches_precision: bool) -> None:
        self._info, self._is_in_call = info, False
        self._vector, self._is_local = vector, isinstance(vector, SyncVectorEnv)
        self._space = vector.single_observation_space
        spec = _spec_of(self._space)
        sees_observations = bool(spec) and (self._is_local or not vector.shared_memory)
        # Leaves that are declared wider pass on whole, and are watched where they arrive.
        self._precision = Precision(
            map_leaves(lambda _, leaf: leaf if leaf.dtype == "float32" else None, spec),
            watches_precision and sees_observations,
        )
        self._fit = _fitter(self._space, spec, "observation") if sees_observations else None
        self._errors: list[MatineeError] = []
        if self._is_local:
            refuse_shared(vector.envs)
            self._stand_ins: dict[str, Any] = {"envs": [_SubEnv(env, self) for env in vector.envs]}
        else:
            failures = _Failures(vector.error_queue, self._space)
            pipes = [_Pipe(x, i, self, failures) for i, x in enumerate(vector.parent_pipes)]
            self._stand_ins = {"parent_pipes": pipes, "error_queue": failures}
        self._real = {name: getattr(vector, name) for name in self._stand_ins}

    def call(self, method: Callable[[Any], Any], argument: Any) -> Any:
        """Call `step` or `reset` of the vector, or of a wrapper round it."""
        self._precision.is_due()
        vars(self._vector).update(self._stand_ins)
        self._is_in_call = True
        try:
            result = method(argument)
            self._is_in_call = False
        except Exception:  # unlike an interruption, this leaves the vector's own state true
            self._is_in_call = False
            raise
        finally:
            vars(self._vector).update(self._real)
            for index, pipe in enumerate(self._stand_ins.get("parent_pipes", ())):
                if pipe is None:  # Gymnasium's mark for a worker that has failed
                    self._vector.parent_pipes[index] = None
        if self._errors:
            error, self._errors = self._errors[0], []
            raise error
        return result

    def end_if_busy(self) -> None:
        """Kill the workers if a call to them is unfinished, since `close` would wait for it."""
        vector = self._vector
        if self._is_local or not (self._is_in_call or vector._state != AsyncState.DEFAULT):
            return
        for process in vector.processes:  # a forked one may have inherited a handler for SIGTERM
            if process.is_alive():
                kill(descendants(process.pid))
                process.kill()
        vector._state = AsyncState.DEFAULT
        vector.close(terminate=True)

    def require_attribute(self, name: str) -> None:
        if self.have(name):
            return
        if self._is_local:
            raise unknown_parameter(name, attribute_names(self._vector.envs[0]))
        # A worker cannot list what lies under its wrappers. Gymnasium makes such a copy too.
        with contextlib.closing(self._vector.env_fns[0]()) as env:
            raise unknown_parameter(name, attribute_names(env))

    def set_attributes(self, by_lane: Mapping[int, Mapping[str, float]]) -> None:
        """Gymnasium's `set_attr` would also write to the lanes that are within an episode."""
        for lane, values in by_lane.items():
            for name, value in values.items():
                if self._is_local:
                    self._vector.envs[lane].set_wrapper_attr(name, value)
                    continue
                pipe, self._is_in_call = self._vector.parent_pipes[lane], True
                pipe.send(("_setattr", (name, value)))
                if not pipe.recv()[1]:
                    error = self._vector.error_queue.get()[2]
                    raise MatineeError(f"The parameter {name} cannot be set: {error!r}.")
                self._is_in_call = False

    def have(self, name: str) -> bool:
        return all(self._vector.call("has_wrapper_attr", name))

    def attribute(self, name: str) -> Any:
        """The first environment's attribute, or None."""
        return self._vector.call("get_wrapper_attr", name)[0] if self.have(name) else None

    def own_limits(self) -> list[int | None]:
        if self._is_local:
            return [own_limit(env) for env in self._vector.envs]
        has_limit = self.have("_max_episode_steps")
        return list(self._vector.get_attr("_max_episode_steps")) if has_limit else [None]

    def checked_reset(self, result: Any) -> tuple[Any, ...]:
        observation, info = read_reset(result)
        return self._observation(observation, is_used=True), ready_to_batch(
            info, self._info, is_reset=True
        )

    def checking(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`step`, with its result checked. It runs for each lane, so the usual case is inline."""
        dtype, shape, ndarray = self._space.dtype, self._space.shape, np.ndarray
        check_slowly, fitted = self._checked_step, self._observation

        def checked_step(action: Any) -> Any:
            result = step(action)
            try:
                observation, reward, terminated, truncated, info = result
            except TypeError, ValueError:
                return check_slowly(result)
            if not (
                type(reward) in PLAIN_REWARDS
                and (terminated is False or type(terminated) in PLAIN_FLAGS)
                and (truncated is False or type(truncated) in PLAIN_FLAGS)
                and type(info) is dict
            ):
                return check_slowly(result)
            is_array = type(observation) is ndarray
            if is_array and observation.dtype is dtype and observation.shape == shape:
                return result
            return fitted(observation, not terminated), reward, terminated, truncated, info

        return (
            (lambda action: self._with_info(checked_step(action))) if self._info else checked_step
        )

    def _checked_step(self, result: Any) -> Any:
        observation, reward, terminated, truncated, info = read_step(result)
        return self._observation(observation, not terminated), reward, terminated, truncated, info

    def _with_info(self, result: Any) -> Any:
        *rest, info = result
        if not self._is_local and "final_info" in info:  # the worker has reset within this step
            final = ready_to_batch(read_info(info["final_info"]), self._info, is_reset=False)
            return *rest, {**ready_to_batch(info, self._info, is_reset=True), "final_info": final}
        return *rest, ready_to_batch(info, self._info, is_reset=False)

    def deferring(self, check: Callable[[Any], Any], result: Any, *harmless: Any) -> Any:
        """An error waits until every reply is read, since the vector could not be closed before."""
        try:
            return check(result)
        except MatineeError as error:
            self._errors.append(error)
            return self._blank(), *harmless

    def _observation(self, observation: Any, is_used: bool) -> Any:
        if not self._fit:
            return observation
        if self._precision.is_watching:
            self._precision.note(observation)
        try:
            return self._fit(observation)
        except MatineeError as error:
            if is_used:
                raise breach(error) from None
            return self._blank()

    def _blank(self) -> Any:
        batch = batch_space(self._space, 1)
        return next(iterate(batch, create_empty_array(self._space, 1)))


class _SubEnv:
    """A stand-in for one environment of a `SyncVectorEnv`."""

    def __init__(self, env: gymnasium.Env, subenvs: SubEnvs) -> None:
        self._env, self._subenvs, self.step = env, subenvs, subenvs.checking(env.step)

    def reset(self, **arguments: Any) -> Any:
        return self._subenvs.checked_reset(self._env.reset(**arguments))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


class _Pipe:
    """The vector's end of the connection to a worker."""

    def __init__(self, pipe: Any, index: int, subenvs: SubEnvs, failures: _Failures) -> None:
        self._pipe, self._index, self._subenvs, self._failures = pipe, index, subenvs, failures
        self._command, self._checked_step = "", subenvs.checking(lambda result: result)

    def send(self, message: tuple[str, Any]) -> None:
        self._command = message[0]
        with contextlib.suppress(BrokenPipeError):  # reading from a dead worker will report it
            self._pipe.send(message)

    def recv(self) -> tuple[Any, bool]:
        try:
            (result, succeeded), subenvs = self._pipe.recv(), self._subenvs
        except EOFError, ConnectionResetError:
            self._failures.dead.append(self._index)
            return None, False
        if succeeded and self._command == "step":
            result = subenvs.deferring(self._checked_step, result, 0.0, False, False, {})
        elif succeeded and self._command == "reset":
            result = subenvs.deferring(subenvs.checked_reset, result, {})
        return result, succeeded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pipe, name)


class _Failures:
    """The queue of the workers' errors, of which the vector raises the last."""

    def __init__(self, queue: Any, space: spaces.Space) -> None:
        self._queue, self._space = queue, space
        self.dead: list[int] = []  # workers that have left without a word

    def get(self) -> tuple[Any, ...]:
        if self.dead:
            index = self.dead.pop()
            problem = f"Worker {index} of the AsyncVectorEnv died, or its environment called exit."
            return index, MatineeError, problem, ""
        index, kind, error, trace = self._queue.get()
        if "write_to_shared_memory(" in trace:
            misfit = MatineeError(f"the observation does not fit {self._space}: {error!r}.")
            return index, MatineeError, str(breach(misfit)), trace
        return index, kind, error, trace


def _spec_of(space: spaces.Space) -> Tree:
    """None for a space such as Text, which a wrapper of the vector may yet turn into numbers."""
    try:
        return from_space(space)
    except MatineeError:
        return None


def _fitter(space: Any, spec: Tree, path: str) -> Callable[[Any], Any]:
    """A function that gives a value the form in which Gymnasium batches it without loss."""
    if isinstance(spec, Leaf):
        return partial(_fit_leaf, spec, space.dtype, path)
    if isinstance(space, spaces.OneOf):  # which is batched as it comes
        return lambda value: value
    keys = list(spec) if isinstance(space, spaces.Dict) else range(len(space))
    fitters = {key: _fitter(space[key], spec[key], join(path, key)) for key in keys}

    def fit(value: Any) -> Any:
        if isinstance(space, spaces.Dict):
            if not (isinstance(value, Mapping) and fitters.keys() <= value.keys()):
                as_given(spec, value, path=path)  # which names what is amiss
            return {key: fit_part(value[key]) for key, fit_part in fitters.items()}
        if not (isinstance(value, tuple) and len(value) == len(fitters)):
            as_given(spec, value, path=path)
        return tuple(fit_part(value[key]) for key, fit_part in fitters.items())

    return fit


def _fit_leaf(leaf: Leaf, dtype: np.dtype, path: str, value: Any) -> Any:
    if type(value) is np.ndarray and value.dtype == dtype and value.shape == leaf.shape:
        return value
    if type(value) is int and dtype == np.int64 and not leaf.shape and abs(value) < 2**63:
        return value
    array = numbers(value, leaf.shape, path)
    if dtype.kind == "f" or array.dtype == dtype:
        return array.astype(dtype)
    if not isinstance(leaf, Real):
        return narrow(leaf, array, path).astype(dtype)
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    if (cast != array).any():
        raise MatineeError(f"{path} should be numbers that {dtype} holds, not {describe(value)}.")
    return cast
