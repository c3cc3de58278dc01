"""Lanes over a user's Gymnasium vector environment, in any autoreset mode."""

import dataclasses
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from ..utils.errors import MatineeError
from ..utils.specs import CHOICE, MASK, Tree, branch_sizes
from ..utils.values import in_declared_types, pick_lane
from .declare import DECLARATIONS, declare
from .frames import Frame
from .host import MASK_METHOD, Endings, GuardedLanes, episode_scalars, picture
from .settings import EnvSettings
from .spaces import from_spaces


class VectorLanes(GuardedLanes):
    """Resets single lanes where the environment can. Elsewhere it follows the autoreset."""

    def __init__(
        self, env: Any, settings: EnvSettings, owned: bool, resets_lanes: bool = False
    ) -> None:
        self.env, self._owned, self._limit = env, owned, settings.max_episode_steps
        base = env.unwrapped
        self._has_parts = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        # The attribute comes first, since Gymnasium shares one metadata dict between instances.
        labelled = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(base, "autoreset_mode", labelled))
        # Wrappers keep their own count of endings, which a reset out of turn would upset.
        is_bare = self._has_parts and env is base
        self._resets_lanes = resets_lanes or is_bare or self._mode == AutoresetMode.DISABLED
        if self._limit and not self._resets_lanes:
            raise MatineeError(
                "max_episode_steps needs to reset single lanes, which this vector environment "
                "cannot. Give it the limit when you make it."
            )

        spec = from_spaces(env.single_observation_space, env.single_action_space)
        self._mask_source = "observation" if spec.masked else None
        if not spec.masked and branch_sizes(spec.action):
            if MASK in self.reset_all([0] * env.num_envs)[1]:
                self._mask_source = "info"
            elif self._holder(MASK_METHOD) or self._parts_have(MASK_METHOD):
                self._mask_source = "method"
        spec = dataclasses.replace(spec, masked=self._mask_source is not None)
        own = SimpleNamespace(**{name: self._attribute(name) for name in DECLARATIONS})
        super().__init__(declare(spec, settings, own), env.num_envs)

        self._fresh = Frame(self.spec, self.num_envs)
        self._steps = np.zeros(self.num_envs, int)
        # Lanes that the environment ended on this step, and those whose next step is a filler.
        self._finished, self._waiting = np.zeros((2, self.num_envs), bool)

    def reset_all(self, seeds: list[int] | None) -> tuple[Any, Any]:
        return self.env.reset(seed=seeds if seeds is None or self._has_parts else seeds[0])

    def reset_some(self, chosen: np.ndarray) -> tuple[Any, Any]:
        return self.env.reset(options={"reset_mask": chosen.copy()})

    def seed(self, seeds: list[int]) -> None:
        self._write(self.start, *self.reset_all(seeds))
        self._steps[:] = self._finished[:] = self._waiting[:] = 0

    def advance(self, action: Tree) -> Endings:
        batch = _batch(self.spec.action, in_declared_types(self.spec.action, action))
        observation, reward, terminated, truncated, info = self.env.step(batch)
        for name, value in [
            ("reward", reward),
            ("terminated", terminated),
            ("truncated", truncated),
        ]:
            if np.shape(value) != (self.num_envs,):
                raise MatineeError(
                    f"The {name} of {self.num_envs} environments has the shape {np.shape(value)}."
                )
        self.successor.reward[:] = reward
        self.discount[:] = np.logical_not(terminated)
        ended = np.logical_or(terminated, truncated, out=self._finished)
        if self._limit:
            self._steps += 1
            ended = ended | (self._steps >= self._limit)
        resets_itself = self._mode == AutoresetMode.SAME_STEP
        self._write(self.successor, observation, info, optional=ended)

        endings: Endings = dict.fromkeys(self._waiting.nonzero()[0].tolist())
        self._waiting[:] = False
        for lane in ended.nonzero()[0].tolist():
            own = _lane_info(info, lane)
            if resets_itself and self._finished[lane]:
                own = self._swap_in_final(lane, own)
            endings[lane] = episode_scalars(own)
        return endings

    def restart(self, lanes: list[int]) -> Collection[int]:
        chosen = np.zeros(self.num_envs, bool)
        chosen[lanes] = True
        automatic = chosen & self._finished
        self._finished[:] = False
        self._steps[chosen] = 0
        if self._mode == AutoresetMode.SAME_STEP:
            self.start.copy_from(self._fresh, automatic)
            chosen &= ~automatic
        elif not self._resets_lanes:
            self.start.mask[automatic] = self._waiting[automatic] = True
            chosen &= ~automatic
        if not chosen.any():
            return lanes
        if self._resets_lanes:
            self._write(self._fresh, *self.reset_some(chosen), optional=~chosen)
            self.start.copy_from(self._fresh, chosen)
            return lanes
        # After a fault there is no other way, so the healthy episodes are cut short too.
        self._write(self.start, *self.reset_all(None))
        self._waiting[:] = False
        return range(self.num_envs)

    def render(self) -> np.ndarray:
        return picture(self.env.render()[0] if self.env.render_mode else None)

    def close(self) -> None:
        if self._owned:
            self.env.close()

    def _swap_in_final(self, lane: int, info: dict[str, Any]) -> dict[str, Any]:
        """Set the next episode's start aside, and return the ending step's own info."""
        if "final_obs" not in info:
            raise MatineeError("In SAME_STEP mode, an ending must come with info['final_obs'].")
        final, info = info["final_obs"], info.get("final_info", {})
        self._fresh.copy_from(self.successor, lane)
        self._fresh.reward[lane] = 0
        self.successor.write[lane](final)
        if self.spec.masked:
            # A method can no longer tell the final mask, so then every option is allowed.
            source = final if self._mask_source == "observation" else info
            self.successor.write_mask(lane, source.get(MASK), optional=True)
        return info

    def _write(self, frame: Frame, observation: Any, info: Any, optional: Any = None) -> None:
        """Fill a frame. The lanes marked in `optional` need not have a mask."""
        frame.write_all(observation)
        if not self.spec.masked:
            return
        if self._mask_source == "method":
            holder = self._holder(MASK_METHOD)
            masks = (
                getattr(holder, MASK_METHOD)() if holder else self.env.unwrapped.call(MASK_METHOD)
            )
        else:
            source = observation if self._mask_source == "observation" else info
            batched = {key: source[key] for key in (MASK, f"_{MASK}") if key in source}
            masks = [_lane_info(batched, lane).get(MASK) for lane in range(self.num_envs)]
        for lane, mask in enumerate(masks):
            frame.write_mask(lane, mask, optional is not None and optional[lane])

    def _holder(self, name: str) -> Any:
        """The outermost layer of the vector environment itself that has this attribute."""
        env = self.env
        while not hasattr(env, name) and isinstance(env, VectorWrapper):
            env = env.env
        return env if hasattr(env, name) else None

    def _parts_have(self, name: str) -> bool:
        return self._has_parts and self.env.unwrapped.call("has_wrapper_attr", name)[0]

    def _attribute(self, name: str) -> Any:
        if not self._holder(name) and self._parts_have(name):
            return self.env.unwrapped.call("get_wrapper_attr", name)[0]
        return getattr(self._holder(name), name, None)


def _batch(spec: Tree, actions: Tree) -> Any:
    """Gymnasium batches a `OneOf` as a tuple of each lane's (index, value)."""
    if isinstance(spec, tuple):
        return tuple(map(_batch, spec, actions))
    if not isinstance(spec, dict):
        return actions
    if CHOICE in spec:
        return tuple(pick_lane(spec, actions, lane) for lane in range(len(actions[CHOICE])))
    return {key: _batch(part, actions[key]) for key, part in spec.items()}


def _lane_info(info: Mapping[Any, Any], lane: int) -> dict[Any, Any]:
    """One lane's entries of a batched dict, in which `_key` says which lanes have `key`."""
    own: dict[Any, Any] = {}
    for key, value in info.items():
        is_flag = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if is_flag or (f"_{key}" in info and not info[f"_{key}"][lane]):
            continue
        if isinstance(value, Mapping):
            own[key] = _lane_info(value, lane)
        elif isinstance(value, tuple):
            own[key] = tuple(_lane_info(dict(enumerate(value)), lane).values())
        elif np.ndim(value):
            own[key] = value[lane]
    return own
