"""Lanes over single Gymnasium environments in this process."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from ..utils.errors import MatineeError
from ..utils.specs import MASK, Category, EnvSpec, Leaf, Tree, branch_sizes
from ..utils.values import in_declared_types, pick_lane
from .declare import DECLARATIONS, declare
from .frames import Frame
from .host import MASK_METHOD, Endings, GuardedLanes, episode_scalars, picture
from .settings import EnvSettings
from .spaces import from_spaces

# The entry of `info` through which an adapter gives a discount, which Gymnasium has no place for.
DISCOUNT = "$discount"

# These only check how an environment is used, as the lanes do themselves.
_CHECKERS = (OrderEnforcing, PassiveEnvChecker)


class SingleLanes(GuardedLanes):
    """Steps each of `envs` in turn. They are closed, and may be altered, only if `owned`."""

    def __init__(self, envs: Sequence[gymnasium.Env], settings: EnvSettings, owned: bool) -> None:
        first = envs[0]
        spec = from_spaces(first.observation_space, first.action_space)
        self._mask_source = _find_mask(spec, envs)
        spec = dataclasses.replace(spec, masked=self._mask_source is not None)
        own = {n: first.get_wrapper_attr(n) for n in DECLARATIONS if first.has_wrapper_attr(n)}
        super().__init__(declare(spec, settings, SimpleNamespace(**own)), len(envs))
        self._owned = list(envs) if owned else []
        stripped = [_strip(env, settings.max_episode_steps, owned) for env in envs]
        self._envs, self._limits = zip(*stripped, strict=True)
        self._remaining = list(self._limits)
        self.max_episode_steps = max(self._limits) if min(self._limits) > 0 else None
        self._split = _splitter(self.spec, len(envs))
        self._has_branches = bool(branch_sizes(spec.action))
        if self._mask_source == "method":
            self._mask_methods = [env.get_wrapper_attr(MASK_METHOD) for env in envs]

    def seed(self, seeds: list[int]) -> None:
        for lane, seed in enumerate(seeds):
            self._begin(lane, seed)

    def restart(self, lanes: list[int]) -> list[int]:
        for lane in lanes:
            self._begin(lane, None)
        return lanes

    def advance(self, action: Tree) -> Endings:
        frame, envs, remaining, masked = (
            self.successor,
            self._envs,
            self._remaining,
            self.spec.masked,
        )
        write, rewards = frame.write, frame.reward
        endings: Endings = {}
        self.discount.fill(1)
        for lane, choice in enumerate(self._split(action)):
            result = envs[lane].step(choice)
            try:
                observation, reward, terminated, truncated, info = result
                rewards[lane] = reward if isinstance(reward, float) else _number(reward)
                remaining[lane] -= 1
                ended = bool(terminated or truncated or not remaining[lane])
            except (TypeError, ValueError):
                raise _bad_result("step", "a reward, terminated, truncated, ", result) from None
            write[lane](observation)
            if info:
                if DISCOUNT in info:
                    self.discount[lane] = info.pop(DISCOUNT)
                if MASK in info and not masked and self._has_branches:
                    raise MatineeError(f"`step` gives info[{MASK!r}], so `reset` must give it too.")
            if masked:
                self._write_mask(frame, lane, observation, info, ended)
            if ended:
                endings[lane] = episode_scalars(info) if info else {}
                if terminated:
                    self.discount[lane] = 0
        return endings

    def render(self) -> np.ndarray:
        return picture(self._envs[0].render() if self._envs[0].render_mode else None)

    def close(self) -> None:
        while self._owned:
            self._owned.pop().close()

    def _begin(self, lane: int, seed: int | None) -> None:
        observation, info = _reset(self._envs[lane], seed)
        self._remaining[lane] = self._limits[lane]
        self.start.write[lane](observation)
        if self.spec.masked:
            self._write_mask(self.start, lane, observation, info, ended=False)

    def _write_mask(
        self, frame: Frame, lane: int, observation: Any, info: Any, ended: bool
    ) -> None:
        if self._mask_source == "method":
            mask = self._mask_methods[lane]()
        else:
            mask = (info if self._mask_source == "info" else observation).get(MASK)
        frame.write_mask(lane, mask, optional=ended)


def _find_mask(spec: EnvSpec, envs: Sequence[gymnasium.Env]) -> str | None:
    if spec.masked:
        return "observation"
    if not branch_sizes(spec.action):
        return None
    # Every lane is reset, so that none has a different history from the others.
    infos = [_reset(env, 0)[1] for env in envs]
    if MASK in infos[0]:
        return "info"
    has_name = envs[0].has_wrapper_attr(MASK_METHOD)
    return "method" if has_name and callable(envs[0].get_wrapper_attr(MASK_METHOD)) else None


def _reset(env: gymnasium.Env, seed: int | None) -> tuple[Any, dict[str, Any]]:
    result = env.reset(seed=seed)
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], dict):
        raise _bad_result("reset", "", result)
    return result[0], result[1]


def _number(reward: Any) -> float:
    return float(reward.item() if isinstance(reward, np.ndarray) else reward)


def _bad_result(method: str, middle: str, result: Any) -> MatineeError:
    return MatineeError(
        f"The environment's `{method}` should return (an observation, {middle}an info dict), "
        f"but it returned {result!r:.300}."
    )


def _wrappers(env: Any) -> Iterator[Any]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _strip(env: Any, limit: int | None, owned: bool) -> tuple[Any, int]:
    """The environment less the wrappers whose work the lanes do, and its step limit or -1."""
    own_limits = []
    while type(env) in (TimeLimit, *_CHECKERS):
        if type(env) is TimeLimit:
            own_limits.append(env._max_episode_steps)
        env = env.env
    needless = (*_CHECKERS, TimeLimit) if limit else _CHECKERS
    for wrapper in _wrappers(env):
        while owned and type(wrapper.env) in needless:
            wrapper.env = wrapper.env.env
        if limit and isinstance(wrapper, TimeLimit) and wrapper._max_episode_steps < limit:
            raise MatineeError(
                f"max_episode_steps={limit} cannot lengthen the TimeLimit inside this instance. "
                "Pass a function that makes the environment."
            )
    return env, limit or min(own_limits, default=-1)


def _splitter(spec: EnvSpec, lanes: int) -> Callable[[Tree], Iterable[Any]]:
    """A function from a batch of actions to each lane's own. They are copies, free to be kept."""
    action = spec.action
    if isinstance(action, Leaf) and (
        action.shape or (isinstance(action, Category) and action.dtype != "bool")
    ):
        dtype, indices = np.dtype(action.dtype), range(lanes)
        return lambda batch: map(np.array(batch, dtype).__getitem__, indices)

    def split(batch: Tree) -> list[Any]:
        typed = in_declared_types(action, batch)
        return [pick_lane(action, typed, lane) for lane in range(lanes)]

    return split
