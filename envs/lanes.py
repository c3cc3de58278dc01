"""What a collector sees of any simulator: a batch of environments that reset themselves."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..utils.specs import (
    MASK,
    Category,
    EnvSpec,
    Tree,
    describe_categories,
    join,
    leaves,
    stored_dtype,
)


class Step(NamedTuple):
    """The result of one action in each lane. Every array has the lanes as its first axis.

    Observations are in the form of `conform`, and masks are bool [L, spec.mask_size].
    """

    observation: Tree  # to act on next: after an ending, the new episode's first
    mask: Any
    reward: Any  # float32
    discount: Any  # float32; 0 at a real termination, otherwise 1 unless the simulator says less
    ended: Any  # bool; the episode is over (terminated, out of time or faulty), or this is filler
    next_observation: Tree  # the true successor, which differs from `observation` where `ended`
    next_mask: Any
    valid: Any  # bool; false for a fault and for the filler step of a next-step autoreset
    fault: Any  # int32 index into `faults(spec)`; 0 if nothing went wrong
    scalars: Mapping[str, Any]  # float32 figures of the episode where `ended`; NaN if unreported


def faults(spec: EnvSpec) -> tuple[str, ...]:
    """What each value of `Step.fault` names.

    A lane with an unusable field is reset at once; its step is `ended`, not `valid`, and holds
    finite numbers. `EMPTY_MASK` means that the next decision has a branch with no option allowed.
    """
    return (
        "",
        MASK,
        "reward",
        *(join("observation", p) for p in leaves(spec.observation)),
        "terminated",
        "truncated",
        MASK_ENTRY,
    )


def describe_fault(spec: EnvSpec, name: str) -> str:
    """What is wrong, for a name out of `faults`: "the reward is not finite"."""
    if name == MASK:
        return f"the {MASK} forbids every option of a branch"
    if name == MASK_ENTRY:
        return f"an entry of the {MASK} is negative or NaN"
    if name in ("terminated", "truncated"):
        return f"the flag {name} is neither true nor false"
    leaf = {join("observation", p): x for p, x in leaves(spec.observation).items()}.get(name)
    if isinstance(leaf, Category):
        return f"the {name} is outside its categories {describe_categories(leaf)}"
    if leaf and stored_dtype(leaf) == np.uint8:
        return f"the {name} does not hold the whole numbers from 0 to 255 of a {leaf.dtype} image"
    is_wide = leaf and leaf.dtype == "float64"
    return f"the {name} is not finite{' (or too large for float32)' if is_wide else ''}"


EMPTY_MASK = 1
MASK_ENTRY = f"{MASK} entry"
# The entry of a compiled state that only saves work. Zeros may take its place at any time.
CACHE = "cache"


class Physics(NamedTuple):
    """What a run must know of a Brax or Playground environment."""

    uses_warp: bool = False  # its kernels are not XLA's, and its lanes share buffers
    num_envs: int | None = None


class CompiledLanes(ABC):
    """JAX environments. The methods are pure, and serve as many lanes as they are given keys."""

    spec: EnvSpec
    max_episode_steps: int | None = None  # the time limit, where one is known
    physics: Physics | None = None
    is_slow = False  # a step is as much work as physics, and as slow to compile
    is_light = False  # neither a step nor a reset is costly

    @property
    def num_envs(self) -> int | None:
        """The one number of lanes that the simulator was built for, if there is one."""
        return self.physics.num_envs if self.physics else None

    @abstractmethod
    def reset(self, keys: Any) -> tuple[Tree, Tree, Any]:
        """From keys [L]: the state (plain arrays, lanes first), the observation and the mask."""

    @abstractmethod
    def step(
        self, keys: Any, state: Tree, action: Tree, batch_axis: str | None = None
    ) -> tuple[Tree, Step]:
        """Take the action tree of `ActionLayout.to_environment`, with fresh keys [L].

        Resets may be skipped on steps that need none. Under `vmap`, name the mapped axis in
        `batch_axis` to keep that saving.
        """

    def step_within_episode(self, keys: Any, state: Tree, action: Tree) -> tuple[Tree, Step]:
        """As `step`, for a caller who has no use for a lane once its episode has ended."""
        return self.step(keys, state, action)

    def staggered(self, state: Tree) -> Tree:
        """A state from `reset`, with the first episodes' time limits spread evenly."""
        return state

    def elapsed(self, state: Tree) -> Any:
        """The steps [L] that each episode has used of its time limit, if that can be staggered."""
        return 0

    @abstractmethod
    def render(self, state: Tree) -> np.ndarray:
        """The first lane as a uint8 picture [H, W, 3]."""

    def close(self) -> None:  # noqa: B027
        """Release what the simulator holds."""


class HostLanes(ABC):
    """Environments that run outside JAX. Returned arrays are good until the next call only."""

    spec: EnvSpec
    num_envs: int
    max_episode_steps: int | None = None  # the longest time limit, if every lane has a known one

    @abstractmethod
    def reset(self, seeds: list[int]) -> tuple[Tree, np.ndarray]:
        """Start every lane from its own seed, and return the observation and the mask."""

    @abstractmethod
    def step(self, action: Tree) -> Step:
        """Take the action tree of `ActionLayout.to_environment`, as NumPy arrays."""

    @abstractmethod
    def render(self) -> np.ndarray:
        """The first lane as a uint8 picture [H, W, 3]."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers, and close the environments that were made here."""
