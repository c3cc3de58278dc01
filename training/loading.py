"""Reading a run folder: its policy, or the point from which it continues."""

from pathlib import Path
from typing import Any

import jax

from ..agents.policy import Policy
from ..utils.errors import MatineeError
from ..utils.specs import EnvSpec
from .checkpoints import read_meta, read_part
from .config import build_agent
from .folder import BEST, CHECKPOINTS, read_config, saved_steps, seed_folder


def load(folder: str | Path, agent: Any = None, *, best: bool = False) -> Policy:
    """The latest policy of a run, or with `best` the one that evaluated best.

    A run with an agent class or Flax modules of your own needs that agent again.
    """
    checkpoint = find_checkpoint(Path(folder), best)
    meta = read_meta(checkpoint)
    agent, spec = build_agent(meta["agent"], agent, to_learn=False), EnvSpec.from_json(meta["spec"])
    like = jax.eval_shape(lambda: agent.init_model(spec, jax.random.key(0)))
    return Policy(read_part(checkpoint, "model", like))


def find_checkpoint(folder: Path, best: bool = False) -> Path:
    kept = folder / (BEST if best else CHECKPOINTS)
    if steps := saved_steps(kept):
        return kept / str(steps[-1])
    config = read_config(folder)
    if config.get("seeds"):
        example = seed_folder(folder, config.get("seed", 0))
        raise MatineeError(f"{folder} holds several seeds. Name one of them, such as {example}.")
    missing = "evaluated policy" if best else "checkpoint"
    raise MatineeError(f"The run at {folder} has no {missing} yet.")


def common_step(folders: list[Path], seeds: int | None) -> int | None:
    """The latest step at which all of these seeds have a checkpoint; None to start afresh."""
    saved = [saved_steps(folder / CHECKPOINTS) for folder in folders]
    common = max(set.intersection(*map(set, saved)), default=None)
    for folder, steps in zip(folders, saved, strict=True):
        ahead = [step for step in steps if common is None or step > common]
        # A crash can leave a seed one checkpoint ahead. Anything more would be real work lost.
        metas = [read_meta(folder / CHECKPOINTS / str(step)) for step in ahead]
        if len(ahead) > 1 or any(meta["seeds"] != seeds for meta in metas):
            raise MatineeError(
                f"{folder} has gone on without the other seeds. Resume each seed's folder alone."
            )
    return common
