"""Recorded episodes, as parts read them and as `evaluate` writes them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tree

from .specs import Tree

MINARI = "minari:"  # before the name of a dataset


class Episodes(NamedTuple):
    """E episodes with N steps in all, one after another, as NumPy arrays.

    A step's successor is the next step's observation, or else its episode's final one.
    """

    observation: Tree  # [N, ...]
    mask: np.ndarray  # bool [N, mask_size], true where an option is allowed
    action: Tree  # [N, ...], in the environment's own units, as chosen at `observation`
    reward: np.ndarray  # [N]
    discount: np.ndarray  # [N]; 0 only at a real termination
    lengths: np.ndarray  # [E]
    final_observation: Tree  # [E, ...]
    final_mask: np.ndarray  # [E, mask_size]

    @classmethod
    def joined(cls, parts: Sequence[Episodes]) -> Episodes:
        """All the episodes of `parts`, in order."""
        return tree.map_structure(lambda *arrays: np.concatenate(arrays), *parts)
