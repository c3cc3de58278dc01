"""Train in games with several agents, and judge each policy by a player that it has never met.

Stop it at any time: the next call keeps the finished runs and resumes the others. The Unity tasks
need --games and --scorer.
"""

import argparse
import dataclasses
import functools
import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import matinee
from matinee.agents import PPO, Policy
from matinee.export import to_onnx

GAMES = 2000  # against a scripted player


def as_mlagents(hidden: tuple[int, ...], buffer: int, beta: float, **settings: Any) -> PPO:
    """What `matinee learn` makes of the stand-in games' configurations."""
    plain = ("normalize_observations", "normalize_returns", "rescale_rewards")
    return PPO(
        **dict.fromkeys((*plain, "rescale_observations", "share_encoder"), False),
        hidden=hidden,
        activation="swish",
        learning_rate=3e-3,
        schedule="constant",
        steer_kl=None,
        rollout=buffer,
        minibatches=buffer // 256,
        epochs=3,
        max_grad_norm=None,
        **{"entropy": beta, "gae_lambda": 0.95, "gamma": 0.99} | settings,
    )


@functools.cache
def best_moves(mine: frozenset[int], theirs: frozenset[int]) -> tuple[int, list[int]]:
    """The value of a tic-tac-toe position to the one to move, and the moves that keep it."""
    lines = ["012", "345", "678", "036", "147", "258", "048", "246"]
    if any(theirs.issuperset(map(int, line)) for line in lines):
        return -1, []
    values = {x: -best_moves(theirs, mine | {x})[0] for x in set(range(9)) - mine - theirs}
    best = max(values.values(), default=0)
    return best, [move for move, value in values.items() if value == best]


def perfect_player(env: Any, state: Any) -> np.ndarray:
    """Which moves it likes [G, moves]."""
    liked = np.zeros(state.legal_action_mask.shape, bool)
    for row, board in zip(liked, np.asarray(state.observation).reshape(-1, 9, 2), strict=True):
        row[best_moves(*(frozenset(np.flatnonzero(x).tolist()) for x in board.T))[1]] = True
    return liked


def careful_player(env: Any, state: Any) -> np.ndarray:
    """In connect four, it takes a win, or else blocks the opponent's."""
    boards, legal = np.asarray(state.observation), np.asarray(state.legal_action_mask)
    games, columns = np.indices(legal.shape)
    rows = 5 - boards.any(3).sum(1)  # where a stone lands; row 0 is the top
    stones, completes = np.pad(boards, [(0, 0), (4, 4), (4, 4), (0, 0)]), False
    for down, right in (0, 1), (1, 0), (1, 1), (1, -1):
        steps = np.array([[1, 2, 3], [-1, -2, -3]])[..., None, None]
        beside = stones[games, rows + 4 + steps * down, columns + 4 + steps * right]
        completes |= beside.cumprod(1).sum((0, 1)) >= 3
    wins, threats = np.moveaxis(completes & legal[..., None], 2, 0)
    return np.where(wins.any(1, keepdims=True), wins, threats)


def against_script(name: str, script: Callable, policy: Policy) -> np.ndarray:
    """The policy's rewards in Pgx itself, as player 0. Pgx draws who opens."""
    import pgx

    env, random = pgx.make(name), np.random.default_rng(0)
    state = jax.jit(jax.vmap(env.init))(jax.random.split(jax.random.key(0), GAMES))
    step, act, rewards = jax.jit(jax.vmap(env.step)), jax.jit(policy.act), np.zeros(GAMES)
    while not state.terminated.all():
        legal = np.asarray(state.legal_action_mask)
        own = act(state.observation.astype(float), legal, jnp.zeros((GAMES, 0)))[0]
        reply = ((2 * script(env, state) + 1 + random.random(legal.shape)) * legal).argmax(1)
        state = step(state, jnp.where(state.current_player == 0, own, reply))
        rewards += np.asarray(state.rewards[:, 0])
    return rewards


def by_scorer(run: Any, task: Task, flags: argparse.Namespace) -> float:
    """The lowest of the behaviours' scores, from their exported files."""
    scores = []
    for own in getattr(run, "runs", {"": run}).values():
        path = to_onnx(own.policy, own.folder / "policy.onnx", unity=True)
        second = ["--second"] if own.folder.name == "South" else []
        command = [sys.executable, "-B", flags.scorer, task.env.partition(":")[2], path, *second]
        found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        scores.append(found["score"])
    return min(scores)


def by_return(run: Any, *_: Any) -> float:
    return run.eval_return


def share_lost(run: Any, *_: Any) -> float:
    return (against_script("tic_tac_toe", perfect_player, run.policy) < 0).mean()


def share_won(run: Any, *_: Any) -> float:
    return (against_script("connect_four", careful_player, run.policy) > 0).mean()


class Task(NamedTuple):
    agent: Any
    env: str
    steps: int
    judge: Callable[..., float]
    least: float = -np.inf
    most: float = np.inf
    settings: Mapping[str, Any] = MappingProxyType({})


ESCAPE, NIM = as_mlagents((32, 32), 2048, 0.01, gamma=0.95), as_mlagents((64,), 1024, 0.02)
UNITY = {"env_args": {"time_horizon": 16}, "eval_episodes": 0}
LEAGUE = {"save_every": 2000, "swap_every": 1000, "window": 5}
SPREAD = "pettingzoo:mpe2.simple_spread_v4", 5_000_000, by_return, -17, np.inf
JAX_SPREAD = "jaxmarl:MPE_simple_spread_v3", 5_000_000, by_return, -17, np.inf
# fmt: off
TASKS = {
    "escape_poca": Task(dataclasses.replace(ESCAPE, group_critic=True), "unity:Escape", 60_000, by_scorer, 0.9, settings=UNITY),  # noqa: E501
    "escape_ppo": Task(ESCAPE, "unity:Escape", 60_000, by_scorer, most=0.3, settings=UNITY),
    "nim": Task(NIM, "unity:Nim", 60_000, by_scorer, 0.9, settings=UNITY | {"self_play": LEAGUE | {"team_change": 10_000}}),  # noqa: E501
    "rivals": Task({"North": NIM, "South": NIM}, "unity:Rivals", 40_000, by_scorer, 0.9, settings=UNITY | {"self_play": LEAGUE | {"team_change": 4000}}),  # noqa: E501
    "spread": Task(PPO(), *SPREAD, {"eval_episodes": 600}),
    "spread_group": Task(PPO(group_critic=True), *SPREAD, {"eval_episodes": 600}),
    "jax_spread": Task(PPO(), *JAX_SPREAD, {"eval_episodes": 600}),
    "jax_spread_group": Task(PPO(group_critic=True), *JAX_SPREAD, {"eval_episodes": 600}),
    "tic_tac_toe": Task(PPO(), "pgx:tic_tac_toe", 2_000_000, share_lost, most=0.02, settings={"self_play": True}),  # noqa: E501
    "connect_four": Task(PPO(), "pgx:connect_four", 30_000_000, share_won, 0.8, settings={"self_play": True}),  # noqa: E501
}
# fmt: on


def measure(name: str, seed: int, flags: argparse.Namespace) -> tuple[float, float]:
    """The score, and the seconds of training."""
    task, out = TASKS[name], flags.out / name / f"seed-{seed}"
    prefix, _, game = task.env.partition(":")
    env = f"unity:{flags.games / game}" if prefix == "unity" else task.env
    if (out / "config.yaml").exists():
        run = matinee.resume(out, quiet=True)
    else:
        run = matinee.train(
            task.agent, env, task.steps, seed=seed, out=out, quiet=True, **task.settings
        )
    seconds = max(x.metrics[-1]["seconds"] for x in getattr(run, "runs", {"": run}).values())
    return task.judge(run, task, flags), seconds


def report(name: str, flags: argparse.Namespace) -> bool:
    task, (scores, seconds) = (
        TASKS[name],
        np.array([measure(name, x, flags) for x in flags.seeds]).T,
    )
    passed = all(task.least <= score <= task.most for score in scores)
    mark = f"at least {task.least}" if task.least > -np.inf else f"at most {task.most}"
    each, verdict = ", ".join(f"{x:.3g}" for x in scores), "" if passed else " MISSED"
    print(f"| {name} | {task.steps:,} | {each} | {mark}{verdict} | {np.median(seconds):.0f} |")
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs", "games"))
    parser.add_argument("--games", type=Path, help="the folder of Unity builds")
    parser.add_argument("--scorer", help="the script that scores an .onnx file in those games")
    flags = parser.parse_args()
    if any(TASKS[x].judge is by_scorer for x in flags.names) and not (flags.games and flags.scorer):
        parser.error("the Unity tasks need --games and --scorer")
    sys.stdout.reconfigure(line_buffering=True)
    print("| Task | Steps | Each seed | Mark | Seconds |", "|---" * 5 + "|", sep="\n")
    results = [report(name, flags) for name in flags.names]
    sys.exit(not all(results))
