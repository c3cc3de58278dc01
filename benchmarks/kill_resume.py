"""Kill a run at random moments, resume it each time, and compare it with one left alone.

    python benchmarks/kill_resume.py [ppo|sac] [--kills 30]

Kills are aimed in turn at training, at a save and at start-up. The exit code is 0 only if every
resume succeeded, the final weights are bit-identical, and the rows have the same steps.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

INTERVAL = 4096
AIMS = ("training", "a save", "training", "a save", "start-up")
TINY = {
    "ppo": "--rollout 32 --epochs 2 --minibatches 2",
    "sac": "--rollout 8 --batch 8 --updates-per-step 0.1 --capacity 5000",
}


def start(*words: object) -> subprocess.Popen:
    return subprocess.Popen([sys.executable, "-m", "matinee", *map(str, words), "--quiet"])


def finish(process: subprocess.Popen) -> None:
    if process.wait():
        sys.exit(f"{process.args} failed with exit code {process.returncode}.")


def kill_once(process: subprocess.Popen, out: Path, aim: str, chance: random.Random) -> bool:
    """Kill `process` at a random moment of `aim`, and say whether a save was cut short."""

    def wait_for(condition: Callable[[], object]) -> None:
        while process.poll() is None and not condition():
            time.sleep(0.002)

    def drafts() -> set[Path]:
        return set(out.glob("checkpoints/*orbax-checkpoint-tmp*"))

    if aim != "start-up":  # so that the run gets on, however slow the machine is
        before = latest(out)
        wait_for(lambda: latest(out) > before)
    if aim == "a save":
        wait_for(lambda: any(draft.name.endswith("tmp") for draft in drafts()))
    time.sleep(chance.uniform(0, {"training": 1, "a save": 0.2, "start-up": 8}[aim]))
    if process.poll() is not None:
        sys.exit(f"{process.args} ended by itself, with exit code {process.returncode}.")
    process.kill()
    process.wait()
    return aim != "start-up" and bool(drafts())


def result(out: Path) -> tuple[bytes, list[int]]:
    import jax

    import matinee

    weights = b"".join(x.tobytes() for x in jax.tree.leaves(matinee.load(out).model))
    lines = (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return weights, [json.loads(line)["step"] for line in lines]


def latest(out: Path) -> int:
    names = [path.name for path in out.glob("checkpoints/*")]
    return max((int(name) for name in names if name.isdecimal()), default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("agent", nargs="?", choices=TINY, default="ppo")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    flags = parser.parse_args()
    # No pace is assumed: the budget is endless, and the end is set once the kills are done.
    # With a constant learning rate, the budget has no effect on the weights.
    train = (
        f"train {flags.agent} matinee:Moving --hidden 8 --num-envs 4 --schedule constant "
        f"{TINY[flags.agent]} --log-every {INTERVAL // 4} --eval-episodes 0 --keep-checkpoints 1"
    ).split()
    chance, in_saves = random.Random(flags.seed), 0
    with tempfile.TemporaryDirectory() as folder:
        killed, whole = Path(folder, "killed"), Path(folder, "whole")
        words = [*train, "--out", killed, "--steps", 10**12, "--checkpoint-every", INTERVAL]
        for number in range(flags.kills):
            process = start(*words) if number == 0 else start("resume", killed)
            aim = AIMS[number % len(AIMS)]
            in_saves += kill_once(process, killed, aim, chance)
            print(f"Kill {number + 1}, aimed at {aim}: checkpoint at step {latest(killed):,}")
        steps = latest(killed) + INTERVAL
        finish(start("resume", killed, "--steps", steps))
        finish(start(*train, "--out", whole, "--steps", steps))
        same = [ours == theirs for ours, theirs in zip(result(killed), result(whole), strict=True)]
    print(f"{flags.kills} kills, {in_saves} of them during a save.")
    print(f"At step {steps:,}: same weights {same[0]}, same rows {same[1]}.")
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
