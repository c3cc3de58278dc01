"""The learning marks of the built-in parts, each of which must hold on two of three seeds.

Stop it at any time: the next call keeps the finished runs and resumes the others. The Unity marks
need MATINEE_UNITY_GAMES, and MATINEE_SHARED for the games' configurations and scorer.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from returns import last_row

import matinee
from matinee.agents import SAC
from matinee.storage.logs import read_rows

MAZE = "gymnasium_robotics:PointMaze_UMaze-v3"


class Mark(NamedTuple):
    wanted: str
    # From the mark's folder and a seed, the figures and whether they are good enough.
    measure: Callable[[Path, int], tuple[list[float], bool]]


def train(folder: Path, seed: int, agent: str, env: str, steps: int, **rest: Any) -> dict[str, Any]:
    """The last row. `rest` may have the agent's `settings`, and the `run`'s."""
    task = {"agent": agent, "env": env, "steps": steps, **rest}
    return last_row(task, folder / f"seed-{seed}", seed)


def expert(folder: Path, agent: str, env: str, steps: int, episodes: int) -> str:
    """A recording of an agent that was trained for so many steps."""
    if not (path := folder / "expert.npz").exists():
        train(folder / "expert", 100, agent, env, steps)
        matinee.evaluate(matinee.load(folder / "expert/seed-100"), env, episodes, record=path)
    return str(path)


def reaches(least: float, agent: str, part: Any, env: str, steps: int, **rest: Any) -> Mark:
    """With a `control`, the agent without the part must stay under that."""
    figure, control = rest.pop("figure", "eval_return"), rest.pop("control", None)

    def measure(folder: Path, seed: int) -> tuple[list[float], bool]:
        settings = {"parts": [part(folder) if callable(part) else part], **rest.get("settings", {})}
        found = train(folder, seed, agent, env, steps, **rest | {"settings": settings})[figure]
        if control is None:
            return [found], found >= least
        alone = train(folder / "alone", seed, agent, env, steps, **rest)[figure]
        return [found, alone], found >= least and alone < control

    without = "" if control is None else f", and alone under {control}"
    return Mark(f"{figure} of {least} after {steps:,} steps{without}", measure)


def steps_to(least: float, most: int, agent: SAC, env: str, steps: int, **run: Any) -> float:
    """The step of the first evaluation of at least `least`, or infinity if none comes by `most`."""

    def has_reached(row: dict[str, Any]) -> bool:
        return row.get("eval_return", -math.inf) >= least

    def watch(progress: Any) -> None:
        if has_reached(progress.metrics[-1]) or progress.steps >= most:
            progress.stop()

    rows = read_rows(run["out"])
    if not any(has_reached(row) or row["step"] >= most for row in rows):
        rows = matinee.train(agent, env, steps, watch=watch, force=True, quiet=True, **run).metrics
    return min((row["step"] for row in rows if has_reached(row)), default=math.inf)


def speeds_up(factor: int, least: float, part: Any, env: str, steps: int, **run: Any) -> Mark:
    """SAC with the part, and alone. If that one never gets there, it counts as needing all."""

    def measure(folder: Path, seed: int) -> tuple[list[float], bool]:
        def needs(name: str, parts: list[Any], most: int) -> float:
            own = {"seed": seed, "out": folder / name / f"seed-{seed}", **run}
            return steps_to(least, most, SAC(parts=parts), env, steps, **own)

        helped = needs("with", [part(folder) if callable(part) else part], steps // factor)
        alone = needs("alone", [], steps)
        return [helped, alone], factor * helped <= min(alone, steps)

    return Mark(f"steps to a return of {least}: 1/{factor} of those without", measure)


def unity(config: str, least: float, folder: Path, seed: int) -> tuple[list[float], bool]:
    player = Path(os.environ["MATINEE_SHARED"], "unity/player")
    game, run = config.partition("_")[0], folder.absolute() / f"seed-{seed}"
    model, call = run / f"{game}.onnx", partial(subprocess.check_output, cwd=player, text=True)
    if not model.exists():
        flags = ["--results-dir", run.parent, "--run-id", run.name, "--seed", str(seed)]
        flags += ["--env", Path(os.environ["MATINEE_UNITY_GAMES"], game), "--base-port", "0"]
        flags += ["--resume" if (run / "configuration.yaml").exists() else "--force"]
        call([sys.executable, "-m", "matinee", "learn", f"configs/{config}.yaml", *flags])
    score = json.loads(call([sys.executable, "-B", "score.py", game, model]))["score"]
    if game != "Balance":
        return [score], score >= least
    # The return would hide a clone that acts at a third of the expert's size.
    steps = matinee.envs.unity.read_demo(player / "demos/Balance.demo").transitions
    blank = np.zeros((len(steps.reward), 0))
    action = matinee.load(run / game).act(steps.observation, steps.mask, blank)[0]["continuous"]
    slope = np.polyfit(steps.action["continuous"].ravel(), np.ravel(action), 1)[0]
    return [score, slope], score >= least and 0.85 <= slope <= 1.15


def imitating(part: str, *teacher: Any) -> Callable[[Path], dict[str, Any]]:
    return lambda folder: {"part": part, "demonstrations": expert(folder.parent / part, *teacher)}


PENDULUM = imitating("gail", "sac", "Pendulum-v1", 20_000, 40), "Pendulum-v1"
HOPPER = imitating("cloning", "ppo", "Hopper-v5", 1_000_000, 10), "Hopper-v5"
NO_REWARD = {"settings": {"reward_weight": 0}}
SMALL = {"settings": {"hidden": (128, 128), "updates_per_step": 0.25}}
SUCCESS = {"run": {"eval_episodes": 100}, "figure": "eval/is_success"}
CAR, CONTINUOUS_CAR = "MountainCar-v0", "MountainCarContinuous-v0"
MARKS = {
    **{
        name: Mark("a score of 0.9", partial(unity, name, 0.9))
        for name in ("Maze_curiosity", "Maze_rnd", "Maze_gail", "Maze_bc")
    },
    "Balance_bc": Mark("a score of 90, slope 0.85 to 1.15", partial(unity, "Balance_bc", 90)),
    "ppo-curiosity": reaches(-199, "ppo", "curiosity", CAR, 200_000),
    "ppo-rnd": reaches(-199, "ppo", "rnd", CAR, 200_000),
    "sac-curiosity": reaches(85, "sac", "curiosity", CONTINUOUS_CAR, 15_000, control=1),
    "sac-rnd": reaches(85, "sac", "rnd", CONTINUOUS_CAR, 15_000, control=1),
    "ppo-gail": reaches(-250, "ppo", *PENDULUM, 300_000, **NO_REWARD),
    "sac-gail": reaches(-250, "sac", *PENDULUM, 20_000, **NO_REWARD),
    "sac-cloning": speeds_up(3, 2000, *HOPPER, 100_000, eval_every=1_000, eval_episodes=10),
    "hindsight-bits": reaches(
        0.9, "sac", "hindsight", "matinee:BitFlip", 80_000, control=0.1, **SMALL | SUCCESS
    ),
    "hindsight-maze": reaches(
        0.9, "sac", "hindsight", MAZE, 40_000, **SUCCESS | {"figure": "eval/success"}
    ),
    "random-shift": speeds_up(
        2, 4, "random_shift", "chase:Chase-v0", 12_000, eval_every=500, eval_episodes=100
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of: {', '.join(MARKS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/parts"))
    flags = parser.parse_args()
    if strangers := set(flags.names) - MARKS.keys():
        parser.error(f"no such mark: {', '.join(strangers)}")
    print("| Name | Mark | Each seed | Met |", "|---" * 4 + "|", sep="\n")
    has_failed = False
    for name in flags.names or MARKS:
        results = [MARKS[name].measure(flags.out / name, seed) for seed in flags.seeds]
        each = "; ".join(", ".join(f"{x:.4g}" for x in figures) for figures, _ in results)
        met = sum(bool(is_good) for _, is_good in results)
        print(f"| {name} | {MARKS[name].wanted} | {each} | {met} of {len(results)} |", flush=True)
        has_failed |= 3 * met < 2 * len(results)
    sys.exit(has_failed)
