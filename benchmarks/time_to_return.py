"""Seconds from the start of a process to a good policy: our defaults against tuned peers.

A run of a million steps counts as there once the training episodes that ended within one window
of steps average the task's return. The peers have the RL Baselines3 Zoo's settings.
"""

import argparse
import importlib
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

STEPS, SEEDS, PEERS = 1_000_000, (0, 1, 2), ("sbx", "stable_baselines3")
BELOW_GOAL = 3  # the exit status of a run that ends without getting there


class Task(NamedTuple):
    agent: str
    goal: float
    window: int
    peer_envs: int
    peer_settings: dict[str, Any]
    peer_normalizes: bool = False


LANDER = {"n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}
HOPPER = {"n_steps": 512, "batch_size": 32, "n_epochs": 5, "learning_rate": 9.81e-5}
HOPPER |= {"gamma": 0.999, "gae_lambda": 0.99, "ent_coef": 2.3e-3, "vf_coef": 0.836}
HOPPER |= {"max_grad_norm": 0.7}
HOPPER_NETWORK = {"net_arch": [256, 256], "log_std_init": -2, "ortho_init": False}
TASKS = {
    "LunarLander-v3": Task("PPO", 200, 16_384, 16, LANDER),
    "Hopper-v5": Task("PPO", 2000, 16_384, 1, HOPPER | {"policy_kwargs": HOPPER_NETWORK}, True),
    "HalfCheetah-v5": Task("SAC", 4000, 4000, 1, {"learning_starts": 10_000}),
}


def run_matinee(env: str, seed: int) -> None:
    import matinee

    task = TASKS[env]
    matinee.train(
        getattr(matinee.agents, task.agent)(),
        env,
        STEPS,
        seed=seed,
        out="run",
        log_every=task.window,
        quiet=True,
        callback=lambda row: announce(task, row["step"], row.get("episode_return", -math.inf)),
    )


def run_peer(name: str, env: str, seed: int) -> None:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    task, returns = TASKS[env], []
    lanes, settings = make_vec_env(env, task.peer_envs, seed), task.peer_settings
    if task.peer_normalizes:
        lanes = VecNormalize(lanes, gamma=settings["gamma"])
    if "policy_kwargs" in settings:
        module, relu = ("jax.nn", "relu") if name == "sbx" else ("torch.nn", "ReLU")
        settings["policy_kwargs"]["activation_fn"] = getattr(importlib.import_module(module), relu)
    algorithm = getattr(importlib.import_module(name), task.agent)
    model = algorithm("MlpPolicy", lanes, seed=seed, **settings)

    def watch(variables: dict[str, Any], _: Any) -> bool:
        returns.extend(info["episode"]["r"] for info in variables["infos"] if "episode" in info)
        if model.num_timesteps % task.window == 0:
            announce(task, model.num_timesteps, statistics.mean(returns or [-math.inf]))
            returns.clear()
        return True

    model.learn(STEPS, watch)


def announce(task: Task, step: int, mean_return: float) -> None:
    print(f"{mean_return:,.0f} at step {step:,}", flush=True)
    if mean_return >= task.goal:
        os._exit(0)


def measure(python: str, name: str, env: str, seed: int, limit: float | None) -> float:
    """A fresh process with an empty compilation cache; infinite if it does not get there."""
    command = [python, Path(__file__).resolve(), env, "--as", name, "--seed", str(seed)]
    with tempfile.TemporaryDirectory() as folder:
        environment, start = os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}, time.monotonic()
        try:
            ended = subprocess.run(
                command, cwd=folder, env=environment, timeout=limit, stdout=subprocess.PIPE
            )
            if ended.returncode not in (0, BELOW_GOAL):
                sys.exit(f"{name} failed on {env}.")
            output, is_there = ended.stdout, ended.returncode == 0
        except subprocess.TimeoutExpired as stopped:
            output, is_there = stopped.stdout or b"", False
        seconds = time.monotonic() - start
    last = (output.decode().splitlines() or ["no window"])[-1]
    print(f"  {name}, seed {seed}: {seconds:.1f} s, {last}{'' if is_there else ', stopped'}")
    return seconds if is_there else math.inf


def compare(env: str, peers: list[str], peers_python: str, patience: float) -> None:
    ours = statistics.median(measure(sys.executable, "matinee", env, s, None) for s in SEEDS)
    best, bound = patience * ours, "under "
    for peer in peers:
        times: list[float] = []
        for seed in SEEDS:
            if times.count(math.inf) <= len(SEEDS) // 2:  # otherwise the median is settled
                times.append(measure(peers_python, peer, env, seed, best))
        if statistics.median(times) < best:
            best, bound = statistics.median(times), ""
    print(f"  ours {ours:.1f} s, which is {bound}{ours / best:.2f} of the faster peer's time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", help=f"any of: {', '.join(TASKS)}")
    parser.add_argument("--peers", type=Path, default=Path(".venv-peers"), help="made if missing")
    parser.add_argument(
        "--patience", type=float, default=20, help="stop a peer at this many times our median"
    )
    parser.add_argument("--against", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--as", dest="name", help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.name == "matinee":
        run_matinee(flags.envs[0], flags.seed)
    elif flags.name:
        run_peer(flags.name, flags.envs[0], flags.seed)
    if flags.name:
        sys.exit(BELOW_GOAL)
    from matched import install_peers

    sys.stdout.reconfigure(line_buffering=True)
    for chosen in flags.envs or TASKS:
        print(chosen)
        compare(chosen, flags.against, install_peers(flags.peers.absolute()), flags.patience)
