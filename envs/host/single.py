"""Lanes over single Gymnasium environments in this process."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np

from ...utils.specs import MASK, Category, EnvSpec, Leaf, Tree, branch_sizes
from ...utils.values import in_declared_types, pick_lane
from ..common.declare import DECLARATIONS, declare
from ..common.masks import MASK_METHOD, find_mask, late_mask_error
from ..common.results import PLAIN_FLAGS, PLAIN_REWARDS, explain_misuse, read_reset, read_step
from ..common.spaces import common_spec, spec_of
from ..parameters import Parameter
from ..settings import EnvSettings, info_shapes, trained_spec
from .buffers import StepBuffer
from .guarded import Endings, GuardedLanes, episode_scalars, picture
from .limits import limit_in_force, longest, own_limit, shortest, strip
from .parameters import EpisodeParameters, attribute_names, checked, unknown_parameter
from .precision import Precision
from .subenvs import refuse_shared

# The entry of `info` through which an adapter gives a discount, which Gymnasium has no place for.
DISCOUNT = "$discount"
# The method through which an adapter gives the last step's info, which takes work to gather.
STEP_INFO = "simulator_step_info"


class SingleLanes(GuardedLanes):
    """Steps each of `envs` in turn. They are closed, and altered until then, only if `owned`."""

    def __init__(self, envs: Sequence[gymnasium.Env], settings: EnvSettings, owned: bool) -> None:
        refuse_shared(list(envs))
        first, spec = envs[0], common_spec(map(spec_of, envs))
        with contextlib.ExitStack() as undo:
            stripped = [strip(e, settings.max_episode_steps, undo if owned else None) for e in envs]
            self._envs, limits = zip(*stripped, strict=True)
            in_force = [limit_in_force(settings, [own_limit(env)]) for env in self._envs]
            spec, self._mask_source = find_mask(
                spec,
                settings,
                # Every lane is reset, so that none has a different history from the others.
                first_info=lambda: [_reset(env, 0)[1] for env in self._envs][0],  # noqa: RUF015
                has_method=lambda: callable(_attribute(first, MASK_METHOD)),
            )
            own = SimpleNamespace(**{name: _attribute(first, name) for name in DECLARATIONS})
            super().__init__(declare(spec, settings, own), len(envs), info_shapes(settings))
            self._cleanup = undo.pop_all()
        for env in envs if owned else ():
            self._cleanup.callback(env.close)
        self.max_episode_steps = longest(map(shortest, zip(limits, in_force, strict=True)))
        self._limits = [limit or -1 for limit in limits]
        self._remaining = list(self._limits)
        self._split = _splitter(self.spec, len(envs))
        self._has_branches = bool(branch_sizes(spec.action))
        self._mask_methods = [_attribute(env, MASK_METHOD) for env in envs]
        self._info_methods = [getattr(env, STEP_INFO, None) for env in envs]
        self._parameters = EpisodeParameters()
        self._precision = Precision(self.spec.observation, is_active=not trained_spec(settings))

    def seed(self, seeds: list[int]) -> None:
        self._parameters.seed(seeds)
        for lane, seed in enumerate(seeds):
            self._begin(lane, seed)

    def restart(self, lanes: list[int]) -> list[int]:
        for lane in lanes:
            self._begin(lane, None)
        return lanes

    def advance(self, action: Tree) -> Endings:
        self.discount.fill(1)
        return self._step_each(enumerate(self._split(action)))

    def advance_others(self, action: Tree, ended: list[int]) -> Endings:
        choices = {lane: x for lane, x in enumerate(self._split(action)) if lane not in ended}
        self.discount[list(choices)] = 1
        return self._step_each(choices.items())

    def _step_each(self, choices: Iterable[tuple[int, Any]]) -> Endings:
        buffer, envs, remaining = self.successor, self._envs, self._remaining
        write, rewards, masked = buffer.write, buffer.reward, self.spec.masked
        is_watched, reads_info = self._precision.is_due(), bool(buffer.info)
        endings: Endings = {}
        for lane, choice in choices:
            try:
                result = envs[lane].step(choice)
            except ValueError as error:
                explain_misuse(error)
                raise
            try:
                observation, reward, terminated, truncated, info = result
                is_plain = (
                    type(reward) in PLAIN_REWARDS
                    and (terminated is False or type(terminated) in PLAIN_FLAGS)
                    and (truncated is False or type(truncated) in PLAIN_FLAGS)
                    and type(info) is dict
                )
            except TypeError, ValueError:
                is_plain = False
            if not is_plain:
                observation, reward, terminated, truncated, info = read_step(result)
            if is_watched:
                self._precision.note(observation, reward)
            rewards[lane] = reward
            remaining[lane] -= 1
            ended = terminated or truncated or not remaining[lane]
            if terminated:
                buffer.write_final(lane, observation)
            else:
                write[lane](observation)
            if info:
                if DISCOUNT in info:
                    self.discount[lane] = info.pop(DISCOUNT)
                if MASK in info and not masked and self._has_branches:
                    raise late_mask_error()
            if reads_info:
                method = self._info_methods[lane]
                buffer.write_info(lane, method() if method else info)
            if masked:
                self._write_mask(buffer, lane, observation, info, ended)
            if ended:
                endings[lane] = episode_scalars(info) if info else {}
                if terminated:
                    self.discount[lane] = 0
        return endings

    def set_parameters(self, values: Mapping[str, Parameter]) -> None:
        values = checked(values)
        if new := values.keys() - self._parameters.values.keys():
            for attributes in map(attribute_names, self._envs):
                for name in sorted(new - attributes):
                    raise unknown_parameter(name, attributes)
        self._parameters.values |= values

    def attribute(self, name: str) -> Any:
        return _attribute(self._envs[0], name)

    def render(self) -> np.ndarray:
        return picture(self._envs[0].render() if self._envs[0].render_mode else None)

    def close(self) -> None:
        self._cleanup.close()

    def _begin(self, lane: int, seed: int | None) -> None:
        if self._parameters.values:
            for name, value in self._parameters.draw(lane).items():
                self._envs[lane].set_wrapper_attr(name, value)
        observation, info = _reset(self._envs[lane], seed)
        self._remaining[lane] = self._limits[lane]
        if self._precision.is_watching:
            self._precision.note(observation)
        self.start.write[lane](observation)
        if self.spec.masked:
            self._write_mask(self.start, lane, observation, info, ended=False)

    def _write_mask(
        self, buffer: StepBuffer, lane: int, observation: Any, info: Any, ended: bool
    ) -> None:
        source = self._mask_source
        assert source
        if source.place == "method":
            mask = self._mask_methods[lane]()
        else:
            mask = source.pick(observation, info)
        buffer.write_mask(lane, mask, optional=ended)


def _attribute(env: gymnasium.Env, name: str) -> Any:
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def _reset(env: gymnasium.Env, seed: int | None) -> tuple[Any, Mapping[Any, Any]]:
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        explain_misuse(error)
        raise
    return read_reset(result)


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
