"""Reading a policy from a run folder."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from ..agents.policy import Policy
from ..utils.errors import MatineeError
from ..utils.paths import Place, local_path
from ..utils.specs import EnvSpec
from .checkpoints import read_meta, read_part
from .config import build_agent
from .folder import BEST, CHECKPOINTS, read_config, seed_folder, seed_folders
from .migrations import agent_as_run
from .shelf import Damaged, is_checkpoint, reading, saved_steps


def load(folder: Place, agent: Any = None, *, best: bool = False) -> Policy:
    """The latest policy of a run, or with `best` the one that evaluated best.

    `folder` may also be one checkpoint's. A run with an agent class or Flax modules of your own
    needs that agent again.
    """
    checkpoint = find_checkpoint(local_path(folder), best)
    try:
        with reading(checkpoint):
            meta = read_meta(checkpoint)
            settings, spec = meta["agent"], EnvSpec.from_json(meta["spec"])
        agent = build_agent(agent_as_run(settings), agent, to_learn=False)
        like = jax.eval_shape(lambda: agent.init_model(spec, jax.random.key(0)))
        return Policy(read_part(checkpoint, "model", like))
    except Damaged as damage:
        if len(saved_steps(checkpoint.parent)) > 1:
            damage.add_note("Move it away to use the one before it.")
        raise


def find_checkpoint(folder: Path, best: bool = False) -> Path:
    kept = folder / (BEST if best else CHECKPOINTS)
    if steps := saved_steps(kept):
        return kept / str(steps[-1])
    if is_checkpoint(folder) and not best:
        return folder
    config = read_config(folder)
    if config.get("seeds"):
        example = seed_folder(folder, config.get("seed", 0))
        raise MatineeError(f"{folder} holds several seeds. Name one of them, such as {example}.")
    missing = "evaluated policy" if best else "checkpoint"
    raise MatineeError(f"The run at {folder} has no {missing} yet.")


def trained_spec(folder: Path, config: Mapping[str, Any]) -> EnvSpec | None:
    """The spec in the latest sound checkpoint of a run, or of any of its seeds."""
    for run in seed_folders(folder) if config.get("seeds") else [folder]:
        for step in reversed(saved_steps(run / CHECKPOINTS)):
            with contextlib.suppress(Damaged), reading(checkpoint := run / CHECKPOINTS / str(step)):
                return EnvSpec.from_json(read_meta(checkpoint)["spec"])
    return None
