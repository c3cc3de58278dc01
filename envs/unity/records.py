"""What a collector sees of a Unity game."""

from typing import NamedTuple

import numpy as np


class Batch(NamedTuple):
    """Records of one behaviour, from all teams and games. N may be 0. No array is ever reused."""

    agent: np.ndarray  # int64 [N]; outlasts episodes; unique over games, teams and restarts
    observation: tuple[np.ndarray, ...]  # [N, ...] for each sensor, in the stored types
    mask: np.ndarray  # bool [N, spec.mask_size]; true is allowed, and terminals allow everything
    reward: np.ndarray  # float32 [N]; earned since the previous record, so by the previous action
    group_reward: np.ndarray  # float32 [N]; likewise
    first: np.ndarray  # bool [N]; a trajectory's first decision, whose rewards no action earned
    interrupted: np.ndarray  # bool [N]; a terminal that is a truncation, and so bootstraps
    team: np.ndarray  # int32 [N]
    group: np.ndarray  # int64 [N]; 0 for none, otherwise unique as `agent` is


class Records(NamedTuple):
    """One step of one behaviour. Handle the fields in order: an agent may be in several."""

    lost: np.ndarray  # int64; agents whose last action a reset or a crash left with no outcome
    terminals: Batch  # each ends a trajectory that has had a decision, and gets no action
    decisions: Batch  # each needs an action, in this order
