"""Rows, TensorBoard and evaluation during training."""

import dataclasses

import gym_toys
import jax
import optax
import pytest
from run_toys import AGENTS, COUNTING, resume, rows, train, weights

import matinee

pytestmark = pytest.mark.usefixtures("unoptimized")


def test_episodes_are_logged_whole_and_in_raw_units(finished):
    metrics = finished().metrics
    assert {(row["episode_return"], row["episode_length"]) for row in metrics} == {(3, 3)}
    assert sum(row["episodes"] for row in metrics) == 4 * (64 // 3)
    assert metrics[0]["episode/success"] == pytest.approx(3 / 5)


def test_a_row_in_which_no_episode_ended_has_no_return():
    metrics = train(env=COUNTING, env_args={"length": 20}, steps=96, log_every=32).metrics
    assert [row.get("episode_return") for row in metrics] == [None, None, 20]
    assert [row["episodes"] for row in metrics] == [0, 0, 4]
    assert metrics[2]["episode/is_success"] == 1 and metrics[2]["episode/terms/speed"] == 2.5


def test_an_agent_that_counts_no_updates_has_its_metrics_logged():
    class Watcher(matinee.agents.Agent):
        name = "paid"

        def learn(self, state, block, key, progress=0.0, axis=None):
            return state, {self.name: block.reward.sum()}

    metrics = train(None, Watcher(hidden=(), rollout=8), COUNTING, steps=64).metrics
    assert [(row["paid"], row["updates"]) for row in metrics] == [(32, 0)]
    Watcher.name = "seconds"
    with pytest.raises(matinee.MatineeError, match="has its own seconds"):
        train(None, Watcher(hidden=(), rollout=8), COUNTING)


def test_intervals_do_not_change_the_weights_and_the_callback_gets_every_row(finished, tmp_path):
    seen = []
    run = train(tmp_path, log_every=1, eval_every=96, eval_episodes=2, callback=seen.append)
    assert weights(run.policy) == weights(finished().policy)
    assert seen == rows(tmp_path) == run.metrics
    assert [row["step"] for row in seen] == list(range(32, 257, 32))
    assert [row["step"] for row in seen if row.get("eval_return") == 3] == [96, 192, 256]


def test_tensorboard_shows_the_rows_once_after_a_resume(copied):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    metrics = resume(copied, steps=320).metrics
    board = events.EventAccumulator(str(copied), purge_orphaned_data=False).Reload()
    assert set(board.Tags()["scalars"]) == metrics[0].keys() - {"step"}
    assert [(event.step, event.value) for event in board.Scalars("loss")] == [
        (row["step"], pytest.approx(row["loss"])) for row in metrics
    ]


def test_the_best_policy_is_kept_through_a_resume(tmp_path):
    pay = {0: 1, 64: 5, 128: 2, 192: 4}  # by the step of the row before
    seen = [{"step": 0}]

    class Moody(gym_toys.Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, pay[seen[-1]["step"]], *rest

    agent = dataclasses.replace(AGENTS["ppo"], schedule="constant")
    evaluation = {"eval_env": Moody, "eval_every": 64, "eval_episodes": 2, "callback": seen.append}
    at_best = train(tmp_path, agent, COUNTING, steps=128, **evaluation)
    last = resume(tmp_path, COUNTING, steps=256, **evaluation)
    assert [row["eval_return"] for row in last.metrics] == [3, 15, 6, 12]
    best = weights(matinee.load(tmp_path, best=True))
    assert best == weights(at_best.policy) != weights(last.policy)
    assert len(list((tmp_path / "best").iterdir())) == 1


def test_nothing_compiles_after_the_first_iteration_and_evaluation(tmp_path):
    counts, compiled = [], []

    def listen(event, *_, **__):
        if event.endswith("/jaxpr_to_mlir_module_duration"):  # comes before any cache is asked
            compiled.append(event)

    agent = dataclasses.replace(AGENTS["ppo"], learning_rate=optax.linear_schedule(1e-3, 0, 20))
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        intervals = {"eval_every": 32, "eval_episodes": 2, "checkpoint_every": 128}
        train(
            tmp_path, agent, steps=320, callback=lambda _: counts.append(len(compiled)), **intervals
        )
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert counts[0] > 0 and counts == [len(compiled)] * 10
    assert weights(matinee.load(tmp_path))  # a policy does not need the schedule again
    with pytest.raises(matinee.MatineeError, match="own learning_rate"):
        resume(tmp_path)
