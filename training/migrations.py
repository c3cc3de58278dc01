"""What a run of an earlier format lacks. It goes on as the run that it began as."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..utils.specs import Tree
from ..utils.trees import named_leaves

_NEXT_START = "lanes/state/key"


def as_run(config: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config.yaml, with the later settings at the values that it really ran with."""
    is_ppo = "initial_std" in config and "gae_lambda" in config and "per_dimension" in config
    is_sac = "initial_temperature" in config and "n_step" in config and "burn_in" in config
    later = {"search_std": False} if is_ppo else {"n_step_entropy": False} if is_sac else {}
    return {"stagger": False, **later, **config}


def arrays_added_since(meta: Mapping[str, Any], like: Tree) -> dict[str, np.ndarray]:
    """Values for the arrays of `like` that the format of this checkpoint did not have."""
    keys = named_leaves(like).get(_NEXT_START)
    if meta["format"] >= 2 or keys is None:
        return {}
    # Format 1 drew a start's key only when it was needed.
    return {
        _NEXT_START: np.random.SeedSequence(meta["iteration"])
        .generate_state(keys.size)
        .reshape(keys.shape)
    }
