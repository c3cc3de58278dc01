"""Lanes over a user's Gymnasium vector environment, in any autoreset mode."""

from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from ...utils.errors import MatineeError
from ...utils.specs import CHOICE, MASK, Tree, branch_sizes
from ...utils.values import in_declared_types, numbers, pick_lane
from ..common.declare import DECLARATIONS, declare
from ..common.masks import MASK_METHOD, find_mask, late_mask_error
from ..common.results import explain_misuse, read_flags, read_reset, read_rewards, split_step
from ..common.spaces import spec_of
from ..parameters import Parameter
from ..settings import EnvSettings, info_shapes, trained_spec
from .buffers import StepBuffer
from .guarded import Endings, GuardedLanes, episode_scalars, picture
from .limits import limit_in_force
from .parameters import EpisodeParameters, checked
from .precision import Precision
from .subenvs import SubEnvs
from .vector_info import copy_entry, lane_info


class VectorLanes(GuardedLanes):
    """Resets single lanes where the environment can. Elsewhere it follows the autoreset."""

    def __init__(
        self, env: Any, settings: EnvSettings, owned: bool, resets_lanes: bool = False
    ) -> None:
        self.env, self._owned, self._limit = env, owned, settings.max_episode_steps
        base, is_new = env.unwrapped, not trained_spec(settings)
        spec = spec_of(env, "single_")
        has_subenvs = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        shapes, self._parameters = info_shapes(settings), EpisodeParameters()
        self._subenvs = SubEnvs(base, shapes, watches_precision=is_new) if has_subenvs else None
        # The attribute comes first, since Gymnasium shares one metadata dict between instances.
        labelled = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(base, "autoreset_mode", labelled))
        # Without shared memory, a reset does not call off the autoreset that a worker has due.
        self._autoreset_stays = (
            isinstance(base, AsyncVectorEnv)
            and not base.shared_memory
            and self._mode == AutoresetMode.NEXT_STEP
        )
        # Wrappers keep their own count of endings, which a reset out of turn would upset.
        is_bare = has_subenvs and env is base and not self._autoreset_stays
        self.can_cut = resets_lanes or is_bare or self._mode == AutoresetMode.DISABLED
        if self._limit and not self.can_cut:
            raise MatineeError(
                "max_episode_steps needs to reset single lanes, which this vector environment "
                "cannot. Give it the limit when you make it."
            )
        self.max_episode_steps = limit_in_force(settings, self.own_limits())

        spec, self._mask_source = find_mask(
            spec,
            settings,
            first_info=lambda: lane_info(
                self._read_reset(self.reset_all, [0] * env.num_envs)[1], 0
            ),
            has_method=self._has_mask_method,
        )
        own = SimpleNamespace(**{name: self.attribute(name) for name in DECLARATIONS})
        super().__init__(declare(spec, settings, own), env.num_envs, shapes)

        if self.spec.action_repeat > 1 and not self.can_cut:
            raise MatineeError(
                "action_repeat needs to reset single lanes, which this vector environment cannot. "
                "Pass a function that makes one environment, or use AutoresetMode.DISABLED."
            )
        self._fresh = StepBuffer(self.spec, self.num_envs)
        self._precision = Precision(self.spec.observation, is_active=is_new)
        self._may_mask = bool(branch_sizes(spec.action)) and not spec.masked
        self._steps = np.zeros(self.num_envs, int)
        # Lanes that the environment ended on this step, and those whose next step is a filler.
        self._finished, self._waiting = np.zeros((2, self.num_envs), bool)

    def own_limits(self) -> list[int | None]:
        if self._subenvs:
            return self._subenvs.own_limits()
        registration = self.env.unwrapped.spec
        return [registration.kwargs.get("max_episode_steps") if registration else None]

    def reset_all(self, seeds: list[int] | None) -> tuple[Any, Any]:
        return self.env.reset(seed=seeds if seeds is None or self._subenvs else seeds[0])

    def reset_some(self, chosen: np.ndarray) -> tuple[Any, Any]:
        return self.env.reset(options={"reset_mask": chosen.copy()})

    def seed(self, seeds: list[int]) -> None:
        self._parameters.seed(seeds)
        self._apply_parameters(np.ones(self.num_envs, bool))
        observation, info = self._read_reset(self.reset_all, seeds)
        if self._precision.is_watching:
            self._precision.note(observation, batch=(self.num_envs,))
        self._write(self.start, observation, info)
        self._steps[:] = self._finished[:] = 0
        self._waiting &= self._autoreset_stays

    def advance(self, action: Tree) -> Endings:
        batch = _batch(self.spec.action, in_declared_types(self.spec.action, action))
        observation, reward, terminated, truncated, info = split_step(
            self._call(self.env.step, batch)
        )
        lanes = (self.num_envs,)
        reward = read_rewards(reward, lanes)
        terminated = read_flags("terminated", terminated, lanes)
        truncated = read_flags("truncated", truncated, lanes)
        if self._precision.is_due():
            self._precision.note(observation, reward, lanes)
        if self._may_mask and MASK in info:
            raise late_mask_error()
        self.successor.reward[:] = reward
        ended = np.logical_or(terminated, truncated, out=self._finished)
        if self._limit:
            self._steps += 1
            ended = ended | (self._steps >= self._limit)
        resets_itself = self._mode == AutoresetMode.SAME_STEP
        self._write(self.successor, observation, info, optional=ended)
        for path, target in self.successor.info.items():
            # In these lanes, `info` is that of a reset.
            restarted = self._finished if resets_itself else self._waiting
            copy_entry(info, path, target, ~restarted)
        # On small arrays, searching the bytes takes a fraction of the time of `any`.
        if 1 not in ended.tobytes() and 1 not in self._waiting.tobytes():
            self.discount.fill(1)
            return {}

        self.discount[:] = ~terminated
        endings: Endings = dict.fromkeys(self._waiting.nonzero()[0].tolist())
        self._waiting[:] = False
        for lane in ended.nonzero()[0].tolist():
            own = lane_info(info, lane)
            if resets_itself and self._finished[lane]:
                own = self._swap_in_final(lane, own, terminated[lane])
            endings[lane] = episode_scalars(own)
        return endings

    def restart(self, lanes: list[int]) -> Collection[int]:
        chosen = np.zeros(self.num_envs, bool)
        chosen[lanes] = True
        automatic = chosen & self._finished
        self._finished[:] = False
        self._steps[chosen] = 0
        # The environment's own reset came before the parameters were set, so then it is repeated.
        if self._mode == AutoresetMode.SAME_STEP and not self._parameters.values:
            self.start.copy_from(self._fresh, automatic)
            chosen &= ~automatic
        elif not self.can_cut:
            self.start.write_mask(automatic, None, optional=True)
            self._waiting[automatic] = True
            chosen &= ~automatic
        if not chosen.any():
            return lanes
        if self.can_cut:
            self._apply_parameters(chosen)
            self._write(self._fresh, *self._read_reset(self.reset_some, chosen), optional=~chosen)
            self.start.copy_from(self._fresh, chosen)
            return lanes
        # After a fault there is no other way, so the healthy episodes are cut short too.
        self._write(self.start, *self._read_reset(self.reset_all, None))
        self._waiting &= self._autoreset_stays
        return range(self.num_envs)

    def set_parameters(self, values: Mapping[str, Parameter]) -> None:
        if not (self._subenvs and self.can_cut):
            return super().set_parameters(values)
        values = checked(values)
        for name in sorted(values.keys() - self._parameters.values.keys()):
            self._subenvs.require_attribute(name)
        self._parameters.values |= values

    def render(self) -> np.ndarray:
        return picture(self.env.render()[0] if self.env.render_mode else None)

    def close(self) -> None:
        if self._owned:
            if self._subenvs:
                self._subenvs.end_if_busy()
            self.env.close()

    def _apply_parameters(self, chosen: np.ndarray) -> None:
        if self._subenvs and self._parameters.values:
            lanes = np.flatnonzero(chosen).tolist()
            self._subenvs.set_attributes({lane: self._parameters.draw(lane) for lane in lanes})

    def _call(self, method: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return self._subenvs.call(method, argument) if self._subenvs else method(argument)
        except (TypeError, ValueError) as error:
            explain_misuse(error)
            raise

    def _read_reset(self, method: Callable[[Any], Any], argument: Any) -> tuple[Any, Any]:
        return read_reset(self._call(method, argument))

    def _swap_in_final(self, lane: int, info: dict[str, Any], terminated: bool) -> dict[str, Any]:
        """Set the next episode's start aside, and return the ending step's own info."""
        if "final_obs" not in info:
            raise MatineeError("In SAME_STEP mode, an ending must come with info['final_obs'].")
        final, info = info["final_obs"], info.get("final_info", {})
        self._fresh.copy_from(self.successor, lane)
        self._fresh.reward[lane] = 0
        self.successor.write_info(lane, info)
        if terminated:
            self.successor.write_final(lane, final)
        else:
            self.successor.write[lane](final)
        if source := self._mask_source:
            # A method can no longer tell the final mask, so then every option is allowed.
            mask = None if source.place == "method" else source.pick(final, info)
            self.successor.write_mask(lane, mask, optional=True)
        return info

    def _write(self, buffer: StepBuffer, observation: Any, info: Any, optional: Any = None) -> None:
        """Fill a buffer. The lanes marked in `optional` need not have a mask."""
        buffer.write_all(observation)
        if not self._mask_source:
            return
        place, name = self._mask_source
        if place == "method":
            holder = self._holder(MASK_METHOD)
            masks = (
                getattr(holder, MASK_METHOD)() if holder else self.env.unwrapped.call(MASK_METHOD)
            )
        else:
            source = observation if place == "observation" else info
            batched = {key: source[key] for key in (name, f"_{name}") if key in source}
            masks = [lane_info(batched, lane).get(name) for lane in range(self.num_envs)]
        if len(masks) != self.num_envs:
            masks = numbers(masks, buffer.mask.shape, f"The {MASK}")
        for lane, mask in enumerate(masks):
            buffer.write_mask(lane, mask, optional is not None and optional[lane])

    def _holder(self, name: str) -> Any:
        """The outermost layer of the vector environment itself that has this attribute."""
        env = self.env
        while not hasattr(env, name) and isinstance(env, VectorWrapper):
            env = env.env
        return env if hasattr(env, name) else None

    def _has_mask_method(self) -> bool:
        if holder := self._holder(MASK_METHOD):
            return callable(getattr(holder, MASK_METHOD))
        return bool(self._subenvs and self._subenvs.have(MASK_METHOD))

    def attribute(self, name: str) -> Any:
        if self._subenvs and not self._holder(name):
            return self._subenvs.attribute(name)
        return getattr(self._holder(name), name, None)


def _batch(spec: Tree, actions: Tree) -> Any:
    """Gymnasium batches a `OneOf` as a tuple of each lane's (index, value)."""
    if isinstance(spec, tuple):
        return tuple(map(_batch, spec, actions, strict=True))
    if not isinstance(spec, dict):
        return actions
    if CHOICE in spec:
        return tuple(pick_lane(spec, actions, lane) for lane in range(len(actions[CHOICE])))
    return {key: _batch(part, actions[key]) for key, part in spec.items()}
