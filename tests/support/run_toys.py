"""The few tiny runs that tests of training share, since each distinct program must be compiled."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import psutil

import matinee
from matinee.agents import PPO, SAC
from matinee.utils.specs import Category, Real

ODD_KEY = "../größe 100%: [x]"
AGENTS = {
    "ppo": PPO(hidden=(4,), rollout=8, epochs=1, minibatches=2),
    "sac": SAC(hidden=(4,), rollout=8, batch=8, updates_per_step=0.1, warmup=40, capacity=64),
}
# An iteration is 32 steps.
SETTINGS = {"steps": 256, "num_envs": 4, "log_every": 64, "eval_episodes": 0, "quiet": True}
COUNTING = "run_toys:Counting-v0"
if "Counting-v0" not in gymnasium.registry:
    gymnasium.register("Counting-v0", "gym_toys:Counter")


class Gauge:
    """Episodes of 3 steps with reward 1, terminated and truncated in turn.

    The first state is Python's 0, and the feature at `ODD_KEY` has mean 100 and deviation 10.
    """

    observation_spec: ClassVar = {ODD_KEY: Real((2,)), "push": Real()}
    action_spec: ClassVar = {"gear": Category(2), "push": Real((), -1, 1)}

    def reset(self, key):
        return self.restart(key, 0)

    def restart(self, key, state):
        return state, self._observe(key, 0)

    def step(self, key, state, action):
        info = {"truncated": state % 6 == 5, "success": state % 6 == 2}
        return state + 1, self._observe(key, action["push"]), 1.0, state % 6 == 2, info

    def _observe(self, key, push):
        return {ODD_KEY: 100 + 10 * jax.random.normal(key, (2,)), "push": jnp.float32(push)}


def train(out=None, agent="ppo", env=Gauge, **settings):
    return matinee.train(
        AGENTS.get(agent) if isinstance(agent, str) else agent, env, out=out, **SETTINGS | settings
    )


def resume(folder, env=Gauge, **changes):
    return matinee.resume(folder, env=env, quiet=True, **changes)


def stop_at(step, number=signal.SIGINT):
    """A callback that sends this process a signal, by default Ctrl-C, at the row of `step`."""
    return lambda row: row["step"] == step and signal.raise_signal(number)


def actions(policy):
    """The policy's deterministic actions in `Gauge` for a few fixed observations, as numbers."""
    seen = [{ODD_KEY: [100 + 7 * x, 100 - 4 * x], "push": x / 3} for x in range(-3, 4)]
    return [[float(x) for x in policy(observation).values()] for observation in seen]


def weights(policy):
    """All weights and statistics, as bytes."""
    return b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(policy.model))


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def untimed(metrics):
    return [{k: x for k, x in row.items() if "second" not in k} for row in metrics]


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def forget_saving(folder):
    """As if the run had been killed before its first checkpoint."""
    path = folder / "versions.json"
    path.write_text(path.read_text().replace('"saved": true', '"saved": false'))


def contents(folder):
    """Every file but the locks."""
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


@contextlib.contextmanager
def started(code, *arguments, **variables):
    """A Python process that has this module's names. It is killed if it outlasts the block."""
    # gRPC would send even a connection to this machine through a proxy.
    environ = {k: x for k, x in os.environ.items() if not k.lower().endswith("_proxy")}
    environ |= {"PYTHONPATH": str(Path(__file__).parent), **variables}
    command = [sys.executable, "-c", f"from run_toys import *\n{code}", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(command, env=environ, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()
