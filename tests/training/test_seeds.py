"""Several seeds in one program, and checkpoints that move between numbers of devices."""

import shutil

import gym_toys
import jax
import numpy as np
import pytest
from run_toys import COUNTING, actions, resume, rows, saved, stop_at, train, weights

import matinee
from matinee import MatineeError

pytestmark = pytest.mark.usefixtures("unoptimized")
SWEEP = {"sweep": {"learning_rate": [1e-3, 1e-2]}, "devices": 2}


def assert_close(one, other, tolerance=1e-4):
    for ours, theirs in zip(*(jax.tree.leaves(p.model) for p in (one, other)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def test_each_seed_is_a_run_of_its_own_and_the_group_resumes(finished, tmp_path):
    runs = train(tmp_path, checkpoint_every=128, **SWEEP)
    assert [run.folder for run in runs] == [tmp_path / "seed-0", tmp_path / "seed-1"]
    assert_close(runs[0].policy, finished().policy)  # the same seed, trained alone
    assert "learning_rate: 0.01\n" in (runs[1].folder / "config.yaml").read_text()
    assert runs[1].metrics[0]["learning_rate"] == pytest.approx(1e-2 * 15 / 16)
    assert weights(matinee.load(runs[1].folder)) == weights(runs[1].policy)
    with pytest.raises(MatineeError, match=r"several seeds.*seed-0"):
        matinee.load(tmp_path)

    shutil.rmtree(tmp_path / "seed-1/checkpoints/256")  # as if killed between the two saves
    for before, after in zip(runs, resume(tmp_path), strict=True):
        assert weights(after.policy) == weights(before.policy)
        assert after.metrics == rows(after.folder) and saved(after.folder) == ["128", "256"]
        assert [(row["seed"], row["step"]) for row in after.metrics] == [
            (after.seed, step) for step in (64, 128, 192, 256)
        ]

    assert resume(tmp_path / "seed-0", steps=288).steps == 288
    with pytest.raises(MatineeError, match="seed-0 has gone on without the other seeds"):
        resume(tmp_path, steps=320)
    train(tmp_path, steps=32, force=True)
    assert not list(tmp_path.glob("seed-*/checkpoints/*")) + list(tmp_path.glob("seed-*/*.yaml"))


def test_a_diverging_seed_is_left_behind_also_when_the_group_resumes(finished, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, callback=stop_at(128), **SWEEP | {"sweep": {"learning_rate": [1e-3, 1e38]}})
    assert "Seed 1 stopped. Training diverged" in (tmp_path / "seed-1/error.txt").read_text()
    sound, diverged = resume(tmp_path)
    assert_close(sound.policy, finished().policy)
    assert sound.steps == 256 and not list(diverged.folder.glob("checkpoints/*"))
    with pytest.raises(MatineeError, match="diverged"):
        _ = diverged.policy


@pytest.mark.slow
def test_seeds_on_host_environments_with_masks_outlive_one_that_diverges(tmp_path):
    sweep = {"learning_rate": [1e38, 1e-3, 1e-3]}
    diverged, *sound = train(tmp_path, env=gym_toys.Masked, sweep=sweep, eval_episodes=2, devices=1)
    assert "diverged" in str(diverged.error) and diverged.eval_return is None
    for run in sound:
        assert run.eval_return in range(4) and run.metrics == rows(run.folder)
        assert sum(row["episodes"] for row in run.metrics) == 4 * (64 // 3)
        assert weights(matinee.load(run.folder, best=True)) == weights(run.policy)
    assert weights(sound[0].policy) != weights(sound[1].policy)


@pytest.mark.slow
def test_a_seed_that_its_environment_stops_keeps_its_weights(tmp_path):
    made = iter(range(8))
    sound, stopped = train(
        tmp_path, env=lambda: gym_toys.Faulty("reward", 20 * (next(made) == 5), None), seeds=2
    )
    assert "reward is not finite" in str(stopped.error) and sound.steps == 256
    assert weights(matinee.load(stopped.folder)) == weights(stopped.policy)


@pytest.mark.slow
def test_a_fault_that_stops_all_seeds_leaves_none_behind(tmp_path):
    with pytest.raises(MatineeError, match="reward is not finite"):
        train(tmp_path, env=lambda: gym_toys.Faulty("reward", 20, None), seeds=2)
    assert [run.steps >= 256 for run in resume(tmp_path, env=COUNTING)] == [True, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sweep": {"learnin_rate": [1, 2]}}, "Did you mean 'learning_rate'"),
        ({"sweep": {"epochs": [1, 2]}}, "Unknown setting to sweep"),
        ({"sweep": {"gamma": [0.9, 2]}}, "gamma cannot be 2"),
        ({"sweep": {"gamma": [0.9, 1]}, "seeds": 3}, "2 values of gamma for 3 runs"),
        ({"seeds": 3, "devices": 2}, "3 seeds cannot be shared evenly"),
    ],
)
def test_a_bad_sweep_is_refused(settings, message):
    with pytest.raises(MatineeError, match=message):
        train(**settings)


@pytest.mark.slow
def test_a_checkpoint_of_two_devices_continues_on_one(tmp_path):
    first = train(tmp_path, "sac", steps=128, devices=2)
    np.testing.assert_allclose(actions(matinee.load(tmp_path)), actions(first.policy), atol=1e-4)
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("devices: 2", "devices: 64"))  # more than here
    run = resume(tmp_path, steps=256)
    assert "devices: 1\n" in config.read_text()
    assert run.policy.model.statistics.count == 256
    assert sum(row["episodes"] for row in run.metrics) == 4 * (64 // 3)
    assert run.metrics[-1]["updates"] > first.metrics[-1]["updates"] > 0
    assert resume(tmp_path, steps=320, devices=2).policy.model.statistics.count == 320
