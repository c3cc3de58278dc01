"""Seconds of training to a return in MuJoCo Playground: our defaults beside Brax's tuned PPO.

Each side runs in a process of its own until its logged training return reaches the goal, and ours
then starts once more to time a warm compilation cache. Both use MJX's JAX implementation and the
task's domain randomiser. Go1 gets boxes for its meshes if Menagerie has not been downloaded.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from box_meshes import write_menagerie
from provenance import describe_machine

GOALS = {"Go1JoystickFlatTerrain": 16, "CheetahRun": 800}
GOAL_RATIO = 1 / 3
ROW_STEPS = 400_000
# A few tiny iterations, whose goal any return meets.
SMOKE = {"environments": 8, "episode": 10, "steps": 8_000, "rows": 3}


class Timing(NamedTuple):
    start_up: float
    seconds: float | None  # of training; None if the goal was not reached
    rate: float


def goal_of(task: str, flags: argparse.Namespace) -> float:
    return 0 if flags.smoke else GOALS[task]


class Stopwatch:
    """Notes each logged return, and ends the process with its timing once that is settled."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags, self._rows = flags, []

    def __call__(self, step: int, value: float | None) -> None:
        flags = self._flags
        self._rows.append((int(step), time.time()))
        if len(self._rows) < SMOKE["rows"]:
            return
        goal = goal_of(flags.tasks[0], flags)
        reached = value is not None and value >= goal
        if reached or self._rows[-1][1] - self._rows[0][1] > flags.patience:
            self.finish(reached)

    def finish(self, reached: bool) -> None:
        (first, then), (last, now) = self._rows[0], self._rows[-1]
        rate = (last - first) / (now - then)
        began = then - first / rate
        timing = Timing(began - self._flags.launched, now - began if reached else None, rate)
        print(json.dumps({"timing": timing}), flush=True)
        os._exit(0)  # Brax has no way to stop early


def train_matinee(task: str, flags: argparse.Namespace, watch: Stopwatch) -> None:
    import matinee

    settings: dict[str, Any] = {"log_every": ROW_STEPS}
    agent, platform = matinee.agents.PPO(), contextlib.nullcontext()
    if flags.smoke:
        agent, platform = matinee.agents.PPO(rollout=16), matinee.utils.assume_platform("gpu")
        settings = {"steps": SMOKE["steps"], "num_envs": SMOKE["environments"], "log_every": 1}
        settings["max_episode_steps"] = SMOKE["episode"]
    with platform:
        matinee.train(
            agent,
            f"playground:{task}",
            seed=flags.seed,
            eval_episodes=0,
            quiet=True,
            callback=lambda row: watch(row["step"], row.get("episode_return")),
            **settings,
        )


def train_brax(task: str, flags: argparse.Namespace, watch: Stopwatch) -> None:
    import jax
    import mujoco_playground as playground
    from brax.training.agents.ppo import networks, train
    from mujoco_playground.config import dm_control_suite_params, locomotion_params

    if not hasattr(jax, "device_put_replicated"):
        jax.device_put_replicated = replicate  # Brax 0.14 calls it, and JAX has removed it
    is_robot = task in playground.locomotion.ALL_ENVS
    tuned = (locomotion_params if is_robot else dm_control_suite_params).brax_ppo_config(task)
    settings = tuned.to_dict() | {"run_evals": False, "num_evals": 1, "num_resets_per_eval": 0}
    settings |= {"log_training_metrics": True, "training_metrics_steps": ROW_STEPS}
    sizes = settings.pop("network_factory", {})
    if flags.smoke:
        settings |= {"num_timesteps": SMOKE["steps"], "episode_length": SMOKE["episode"]}
        settings |= {"num_envs": SMOKE["environments"], "batch_size": SMOKE["environments"]}
        settings |= {"num_minibatches": 1, "training_metrics_steps": 1}
    train.train(
        playground.registry.load(task, config_overrides={"impl": "jax"}),
        network_factory=functools.partial(networks.make_ppo_networks, **sizes),
        randomization_fn=playground.registry.get_domain_randomizer(task),
        wrap_env_fn=playground.wrapper.wrap_for_brax_training,
        progress_fn=lambda step, figures: watch(step, figures.get("episode/sum_reward")),
        seed=flags.seed,
        **settings,
    )


def replicate(values: Any, devices: list[Any]) -> Any:
    """A copy of each array on each device, along a new first axis."""
    import jax

    copies = jax.tree.map(lambda x: jax.numpy.array([x] * len(devices)), values)
    return jax.pmap(lambda own: own, devices=devices)(copies)


def contest(flags: argparse.Namespace) -> None:
    """One side's process."""
    from mujoco_playground._src import mjx_env

    if not mjx_env.MENAGERIE_PATH.exists():
        folder = write_menagerie(Path(os.environ["JAX_COMPILATION_CACHE_DIR"], "menagerie"))
        mjx_env.MENAGERIE_PATH = type(mjx_env.MENAGERIE_PATH)(folder)
    watch = Stopwatch(flags)
    globals()[f"train_{flags.side}"](flags.tasks[0], flags, watch)
    watch.finish(reached=False)


def measure(side: str, task: str, seed: int, cache: str, patience: float, smoke: bool) -> Timing:
    command = [sys.executable, __file__, task, "--side", side, "--seed", str(seed)]
    command += ["--patience", str(patience), "--launched", str(time.time())] + ["--smoke"] * smoke
    variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    lines = [line for line in result.stdout.splitlines() if line.startswith('{"timing"')]
    if not lines:
        sys.exit(f"{side} failed on {task}:\n{result.stdout}{result.stderr}")
    return Timing(*json.loads(lines[0])["timing"])


def compare(task: str, flags: argparse.Namespace) -> None:
    timings: dict[str, list[Timing]] = {"matinee": [], "brax": [], "warm": []}
    for seed in range(1 if flags.smoke else flags.seeds):
        for side in ("matinee", "brax"):
            with tempfile.TemporaryDirectory() as cache:
                timings[side].append(measure(side, task, seed, cache, flags.patience, flags.smoke))
                if side == "matinee":
                    timings["warm"].append(measure(side, task, seed, cache, 0, flags.smoke))

    def median(side: str, figure: str) -> float:
        return statistics.median(getattr(x, figure) or float("inf") for x in timings[side])

    def each(side: str) -> str:
        return ", ".join(
            "never" if x.seconds is None else f"{x.seconds:.1f}" for x in timings[side]
        )

    ratio = median("matinee", "seconds") / median("brax", "seconds")
    rates = ", ".join(f"{median(side, 'rate'):,.0f}" for side in ("matinee", "brax"))
    waits = ", ".join(f"{median(side, 'start_up'):.0f}" for side in ("matinee", "warm", "brax"))
    cells = (
        task,
        goal_of(task, flags),
        each("matinee"),
        each("brax"),
        f"{ratio:.2f}",
        f"{GOAL_RATIO:.2f}",
    )
    print("|", " | ".join(map(str, (*cells, rates, waits))), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of: {', '.join(GOALS)}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--patience", type=float, default=300, help="seconds before giving up")
    parser.add_argument("--smoke", action="store_true", help="tiny runs that only test this script")
    for internal, kind in [("--side", str), ("--seed", int), ("--launched", float)]:
        parser.add_argument(internal, type=kind, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if strangers := set(given.tasks) - set(GOALS):
        parser.error(f"no goal is set for {', '.join(strangers)}")
    if given.side:
        contest(given)
    print(describe_machine(needs_accelerator=not given.smoke))
    print(
        "| Task | Return | Our seconds | Brax's seconds | Ratio | Goal | Steps/s: ours, Brax's "
        "| Start-up, s: cold, warm, Brax's |",
        "|---" * 8 + "|",
        sep="\n",
    )
    for chosen in given.tasks or GOALS:
        compare(chosen, given)
