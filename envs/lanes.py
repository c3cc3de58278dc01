"""What a collector sees of any simulator: a batch of environments that reset themselves."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..utils.specs import MASK, EnvSpec, Tree, join, leaves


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

    A lane with a non-finite field is reset at once; its step is `ended`, not `valid`, and holds
    finite numbers. `EMPTY_MASK` means that the next decision has a branch with no option allowed.
    """
    return (
        "",
        MASK,
        "reward",
        *(join("observation", p) for p in leaves(spec.observation)),
    )


EMPTY_MASK = 1


class CompiledLanes(ABC):
    """JAX environments. Both methods are pure, and serve as many lanes as they are given keys."""

    spec: EnvSpec

    @abstractmethod
    def reset(self, keys: Any) -> tuple[Tree, Tree, Any]:
        """From keys [L]: the state (plain arrays, lanes first), the observation and the mask."""

    @abstractmethod
    def step(
        self, keys: Any, state: Tree, action: Tree, batch_axis: str | None = None
    ) -> tuple[Tree, Step]:
        """Take the action tree of `ActionLayout.to_environment`, with fresh keys [L].

        Resets are computed only on steps where some lane ends. Under `vmap`, name the mapped axis
        in `batch_axis` to keep that saving.
        """

    @abstractmethod
    def render(self, state: Tree) -> np.ndarray:
        """The first lane as a uint8 picture [H, W, 3]."""

    def close(self) -> None:  # noqa: B027
        """Release what the simulator holds."""


class HostLanes(ABC):
    """Environments that run outside JAX. Returned arrays are good until the next call only."""

    spec: EnvSpec
    num_envs: int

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
