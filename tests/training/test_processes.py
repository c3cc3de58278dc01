"""Real processes that are killed, signalled or short of disk space."""

import json
import signal
import sys

import gym_toys
import numpy as np
import psutil
import pytest
from run_toys import actions, resume, rows, saved, started, train, weights

import matinee
from matinee import MatineeError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("unoptimized"),
    pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals"),
]

KILLED_IN_A_SAVE = """
def kill_before_the_rename(event, arguments):
    if event == "os.rename" and Path(arguments[1]).name == "128":
        os.kill(os.getpid(), signal.SIGKILL)

print(json.dumps(actions(matinee.load(sys.argv[2]))), flush=True)
sys.addaudithook(kill_before_the_rename)
train(sys.argv[1], checkpoint_every=64, keep_checkpoints=1)
"""

SHORT_OF_SPACE = """
import resource, time

def shrink(row):
    if row["step"] == 128:
        while not Path(sys.argv[1], "checkpoints/64").exists():
            time.sleep(0.01)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

try:
    train(sys.argv[1], checkpoint_every=64, keep_checkpoints=1, callback=shrink, steps=128)
except matinee.MatineeError as error:
    sys.exit(str(error))
"""

WITH_WORKERS = """
report = lambda row: print(row["step"], flush=True)
from gym_toys import Counter
train(sys.argv[1], env=Counter, workers=2, steps=10**9, callback=report)
"""


def test_a_kill_during_a_save_leaves_the_checkpoint_before(finished, tmp_path):
    with started(KILLED_IN_A_SAVE, tmp_path, finished().folder, JAX_NUM_CPU_DEVICES="1") as process:
        printed, errors = process.communicate(timeout=200)
    assert process.returncode == -signal.SIGKILL, errors
    assert json.loads(printed) == actions(finished().policy)  # P15, in a new process
    assert saved(tmp_path) == ["128.orbax-checkpoint-tmp", "64"]
    assert matinee.load(tmp_path).model.statistics.count == 64
    run = resume(tmp_path)
    assert weights(run.policy) == weights(finished().policy)  # P29, in a new process
    assert [row["step"] for row in rows(tmp_path)] == [64, 128, 192, 256]
    assert saved(tmp_path) == ["256"]


def test_a_failed_write_is_reported_and_leaves_the_checkpoint_before(tmp_path):
    with started(SHORT_OF_SPACE, tmp_path) as process:
        errors = process.communicate(timeout=200)[1]
    assert "A checkpoint could not be written" in errors and "File too large" in errors
    assert process.returncode == 1 and "Traceback" not in errors
    # Writes that were still under way may leave a draft, which the next save removes.
    assert set(saved(tmp_path)) - {"128.orbax-checkpoint-tmp"} == {"64"}
    assert matinee.load(tmp_path).model.statistics.count == 64
    assert resume(tmp_path).steps == 128 and saved(tmp_path) == ["128"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_saves_and_leaves_no_worker(number, tmp_path):
    with started(WITH_WORKERS, tmp_path) as process:
        assert process.stdout.readline() == "64\n", process.stderr.read()
        workers = process.children()
        for member in (*workers, process):  # as a terminal and a scheduler do
            member.send_signal(number)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode in (-number, 128 + number), errors
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)
    (step,) = saved(tmp_path)
    assert 0 <= int(step) - rows(tmp_path)[-1]["step"] < 64


@pytest.mark.parametrize(("fault", "message"), [("raise", "gearbox"), ("exit", "exit code 7")])
def test_a_failed_worker_ends_the_run_with_a_checkpoint(fault, message, tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(MatineeError, match=f"Worker 0 .*{message}"):
        train(
            tmp_path,
            env=gym_toys.Faulty,
            env_args={"fault": fault, "at": 20, "seed": None},
            workers=2,
        )
    assert set(psutil.Process().children()) <= before
    assert saved(tmp_path) == ["64"]
    assert np.isfinite(matinee.load(tmp_path)([0]))
