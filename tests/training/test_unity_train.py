"""`matinee.train` and `matinee.evaluate` on the fake game."""

import jax
import numpy as np
import pytest

import matinee
from matinee.agents import PPO, SAC

unity_fake = pytest.importorskip("unity_fake")
unity_play = pytest.importorskip("unity_play")

AGENT = PPO(hidden=(16,), learning_rate=0.01, rollout=256, epochs=4, minibatches=2, gamma=0.5)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return f"unity:{unity_fake.executable(tmp_path_factory.mktemp('game'))}"


@pytest.mark.slow
def test_a_build_trains_through_a_crash_evaluates_and_resumes(build, tmp_path):
    game = {"game_args": ["--crash-after", "300", "--late-after", "9"], "behaviors": ["Echo"]}
    game |= {"parameters": {"wind": 2.0}, "restarts_per_period": None}
    run = matinee.train(AGENT, build, 6000, num_envs=2, env_args=game, out=tmp_path, quiet=True)
    assert run.eval_return > 4.3  # of 5; random play earns about 2.3
    assert run.metrics[0]["game/Fake/wind"] == 2
    assert {row["episode_length"] for row in run.metrics} == {5}

    result = matinee.evaluate(matinee.load(tmp_path), build, 11, seed=3)
    assert result.lengths.tolist() == [5] * 11 and result.returns.mean() > 4.3
    np.testing.assert_array_equal(
        matinee.evaluate(run.policy, build, 11, seed=3).returns, result.returns
    )
    with pytest.raises(matinee.MatineeError, match="does not fit"):
        matinee.evaluate(run.policy, build, env_args={"game_args": ["--actions", "discrete"]})

    resumed = matinee.resume(tmp_path, run.steps + 500, quiet=True, eval_episodes=0)
    assert resumed.metrics[-1]["episode_return"] > 4


@pytest.mark.slow
def test_an_open_connection_serves_training_and_then_evaluation():
    with unity_play.make() as editor:
        unity_fake.in_thread(unity_fake.play, editor.ports[0])
        run = matinee.train(AGENT, editor, 500, eval_episodes=3, quiet=True)
    assert run.steps >= 500 and run.metrics[-1]["eval_length"] == 5


@pytest.mark.slow
@pytest.mark.parametrize("agent", [AGENT, SAC(hidden=(4,), batch=4, warmup=8, capacity=256)])
def test_an_old_game_is_warned_of_once_and_learning_compiles_once(agent, build, caplog):
    game = {"game_args": ["--communicator", "1.4.0", "--package", "1.8.0"]}
    jax.config.update("jax_log_compiles", True)  # in all threads, unlike the context manager
    try:
        matinee.train(agent, build, 512, env_args=game, eval_episodes=1, quiet=True)
    finally:
        jax.config.update("jax_log_compiles", False)
    for words in ("predates", "upgrade the package", "XLA compilation of jit(_phase)"):
        assert caplog.text.count(words) == 1


def test_several_behaviours_need_one_named(build):
    with pytest.raises(matinee.MatineeError, match="behaviours Echo, Late"):
        matinee.train(AGENT, build, env_args={"game_args": ["--late-after", "0"]})


def test_a_function_that_makes_a_game_is_refused():
    with pytest.raises(matinee.MatineeError, match="not a function"):
        matinee.train(AGENT, unity_play.make)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seeds": 2}, "one seed at a time"),
        ({"devices": 2}, "one device"),
        ({"eval_every": 10}, "cannot be opened twice"),
        ({"drop_nonfinite": 0.1}, "finite"),
    ],
)
def test_what_a_game_cannot_do_is_refused_before_it_starts(settings, message):
    with pytest.raises(matinee.MatineeError, match=message):
        matinee.train(AGENT, "unity:", env_args={"port": 0, "timeout": 0.1}, **settings)
