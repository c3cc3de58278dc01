"""The pool of opponents, and whole runs of self-play."""

import dataclasses
import json

import imageio.v2 as imageio
import jax
import numpy as np
import pytest
from jax_games import Hands, Lever, Rounds
from run_toys import weights

import matinee
from matinee import MatineeError
from matinee.agents import PPO, SAC, Policy
from matinee.cli import main
from matinee.storage.checkpoints import read_arrays
from matinee.training import RunSettings, SelfPlay, play
from matinee.training.evaluation.scoring import Scorer, match_of
from matinee.training.loading import find_checkpoint
from matinee.training.multiagent.pool import Pool
from matinee.utils import Category, EnvSpec, Real

zoo_toys = pytest.importorskip("zoo_toys")
pytestmark = pytest.mark.usefixtures("unoptimized")

SMALL = {"hidden": (16,), "learning_rate": 0.01, "minibatches": 2, "epochs": 4}


def numbered(number):
    """A model whose arrays all hold this number."""
    spec = EnvSpec(Real(1), Category(2))
    shapes = jax.eval_shape(lambda: PPO(hidden=()).init_model(spec, jax.random.key(0)))
    return jax.tree.map(lambda x: np.full(x.shape, number, x.dtype), shapes)


def new_pool():
    return jax.device_get(jax.jit(Pool.init, static_argnums=1)(numbered(0), SelfPlay(window=3)))


def saved_pool(folder):
    arrays = read_arrays(find_checkpoint(folder), "rest")
    return {x.removeprefix("opponents/"): arrays[x] for x in arrays if x.startswith("opponents/")}


def test_the_window_keeps_the_latest_snapshots_and_a_swap_spares_the_games_under_way():
    pool, latest, drawn = new_pool(), numbered(9), []
    save, swap = jax.jit(Pool.saved), jax.jit(Pool.swapped)
    for number in (1, 2, 3, 4):
        pool = save(pool._replace(rating=np.float32(number)), numbered(number), number != 2)
    assert pool.ratings.tolist() == [4, 1, 3] and "critic_head_0" not in pool.snapshots.params
    for _ in range(300):
        pool = swap(pool, latest, 0, 0.25)
        numbers = [int(np.asarray(x.statistics.digits)[0]) for x in pool.playing]
        assert not drawn or numbers[1 - int(pool.slot)] == drawn[-1]
        drawn.append(numbers[int(pool.slot)])
    assert {x: round(drawn.count(x) / 75) for x in set(drawn)} == {1: 1, 3: 1, 4: 1, 9: 1}


def test_a_learner_with_frozen_weights_fits_into_the_pool():
    learner = numbered(1)
    learner = dataclasses.replace(learner, frozen=learner.select(["critic"]))
    after = jax.eval_shape(lambda pool, x: pool.saved(x).swapped(x, 0, 0.5), new_pool(), learner)
    assert jax.tree.structure(after) == jax.tree.structure(new_pool())


@pytest.mark.parametrize(("awaits", "outcomes"), [(True, [1, -1, 1, -1]), (False, [0, 0, 1, -1])])
def test_an_agent_that_has_left_shares_its_groups_result(awaits, outcomes):
    with matinee.make_env(zoo_toys.Soccer()) as game:
        scorer, records = Scorer(4, awaits), game.reset(0)["player"]
        red_hits = (records.decisions.observation[:, 0] > 0) ^ (records.decisions.team == 1)
        for actions in (red_hits, red_hits, red_hits[:2]):
            scorer.add(records)
            records = game.step({"player": actions.astype(int)})["player"]
        scorer.add(records)
    assert scorer.done and match_of([scorer]).outcomes.tolist() == outcomes


def test_ratings_move_by_the_surprise():
    pool = new_pool()._replace(ratings=np.float32([1600, 0, 0]), places=np.int32([0, -1]))
    win = np.float32([[0, 0, 1], [0, 0, 0]])
    gains = pool.gains(pool, win)
    after = pool.gaining(gains).paying(gains)
    np.testing.assert_allclose([after.rating - 1200, 1600 - after.ratings[0]], 10 / 11, atol=1e-3)
    gains = pool.gains(pool, win[::-1])  # against itself
    assert (
        gains.tolist() == pytest.approx([0, 0.5], abs=1e-4)
        and pool.gaining(gains).paying(gains).rating == 1200
    )

    learner = opponent = 1200.0
    for score in [1, 0.5, 1, 0, 0.5] * 400:
        change = score - 1 / (1 + 10 ** ((opponent - learner) / 400))
        learner, opponent = learner + change, opponent - change
    at_once = new_pool().gains(new_pool(), np.float32([[400, 800, 800], [0, 0, 0]]))
    assert at_once.sum() == pytest.approx(learner - 1200, rel=0.05)


@pytest.mark.slow
def test_groups_teams_memory_and_self_play_together(tmp_path):
    agent = PPO(group_critic=True, memory="gru", memory_size=8, sequence=4, rollout=320, **SMALL)
    league = SelfPlay(save_every=2000, swap_every=500, team_change=3000, window=2)
    settings = {"self_play": league, "out": tmp_path, "quiet": True, "eval_episodes": 40}
    run = matinee.train(agent, zoo_toys.Soccer, 11_000, **settings)
    assert run.metrics[-1]["episode/elo"] > 1220 and run.metrics[-1]["eval/loss"] == 0
    for role in (0, 1):  # the second is never paid, and has left when its team is
        for corner in (0, 1):
            memory = run.policy.step([2 * corner - 1, 0, role, 0])[1]
            assert run.policy.step([0, 1, role, 0], memory)[0] == corner
    before = saved_pool(tmp_path)
    assert before["turn"][:2].tolist() == [3, 1] and before["saves"] == 6

    matinee.resume(tmp_path, run.steps + 1, env=zoo_toys.Soccer, quiet=True, eval_episodes=0)
    after = saved_pool(tmp_path)
    assert after["turn"][:2].tolist() == [3, 1] and after["turn"][2] > before["turn"][2]
    assert abs(after["rating"] - before["rating"]) < 10
    for name in (name for name in before if name.startswith("snapshots")):
        np.testing.assert_array_equal(after[name], before[name])


@pytest.mark.slow
def test_unlike_agents_take_turns_and_their_runs_play_each_other(tmp_path, capsys):
    sac = SAC(hidden=(16,), learning_rate=0.01, batch=32, warmup=64, updates_per_step=0.25)
    agents, out = {"north": PPO(rollout=128, **SMALL), "south": sac}, tmp_path / "run"
    league = {"save_every": 400, "swap_every": 200, "team_change": 500}
    settings = {"env_args": {"names": list(agents)}, "quiet": True, "eval_episodes": 0}
    run = matinee.train(agents, "pettingzoo:zoo_toys", 2500, self_play=league, out=out, **settings)
    for name, policy in run.policies.items():
        assert [policy({"pile": pile}, [1, 1]) for pile in (2, 4, 5)] == [1, 0, 1]
        assert "episode/elo" in run.runs[name].metrics[-1] and run.runs[name].steps < 2600
    assert saved_pool(out / "south")["turn"][0] >= 8

    def evaluate(*flags):
        with pytest.raises(SystemExit, match="0"):
            main(["eval", *map(str, flags), "--env-args", "pile=4"])
        return capsys.readouterr().out

    both = json.loads(evaluate(out, "--json", "--video", tmp_path / "game.gif"))
    assert (both["north"]["outcomes"], both["south"]["mean"]) == ([1] * 20, -1)  # north opens
    assert len(imageio.mimread(tmp_path / "game.gif")) == 3
    assert "won 0, drew 0, lost 20" in evaluate(out / "south", "--against", out / "north")
    for flags, message in [
        (["--step", "7"], "south has no checkpoint of step 7"),
        (["--record", str(tmp_path / "expert")], "takes no --record"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main(["eval", str(out / "south"), *flags])
        assert message in capsys.readouterr().err
    match = play(run.policies["south"], zoo_toys.Stones(pile=4), 5, against=run.policies["north"])
    assert match.outcomes.tolist() == [1, 1, 1, -1, -1]  # they change sides


@pytest.mark.slow
def test_in_a_jax_game_the_pool_is_in_the_loop_and_a_resume_is_exact(tmp_path):
    agent = PPO(rollout=8, schedule="constant", **SMALL)
    league = SelfPlay(save_every=512, swap_every=256, window=2)
    settings = {"self_play": league, "num_envs": 8, "quiet": True, "checkpoint_every": 1024}
    whole = matinee.train(agent, Hands(), 2048, out=tmp_path / "whole", **settings)
    assert whole.metrics[-1]["eval/loss"] == 0 < whole.metrics[-1]["episode/elo"] - 1210
    assert sum(whole.metrics[0][f"episode/{x}"] for x in ("win", "draw", "loss")) == pytest.approx(
        1
    )
    pool = saved_pool(whole.folder)
    assert (pool["saves"], pool["swaps"]) == (5, 8)

    find_checkpoint(whole.folder).rename(tmp_path / "last")
    resumed = matinee.resume(whole.folder, env=Hands(), quiet=True, eval_episodes=0)
    assert weights(resumed.policy) == weights(whole.policy)
    np.testing.assert_equal(saved_pool(whole.folder), pool)


def test_a_swap_counts_the_steps_of_all_opponents(tmp_path):
    settings = {"self_play": {"swap_every": 128}, "num_envs": 8, "eval_episodes": 0}
    run = matinee.train(PPO(hidden=(), rollout=8), Rounds(), 256, out=tmp_path, **settings)
    assert saved_pool(run.folder)["swaps"] == 4  # two opponents have made 512 steps


def test_self_play_is_recorded_in_full():
    assert RunSettings(self_play={"window": 3}).self_play == vars(SelfPlay(window=3))
    assert RunSettings(self_play={}) == RunSettings(self_play=True) != RunSettings(self_play=False)


def test_self_play_against_a_frozen_policy_is_refused():
    policies = {"left": PPO(), "right": Policy(numbered(0))}
    with pytest.raises(MatineeError, match="only one team learns"):
        matinee.train(policies, Hands(), self_play=True)


def test_a_run_too_short_for_every_side_to_learn_says_so(caplog):
    with pytest.raises(MatineeError, match="minibatches"):  # which spares the training
        matinee.train(PPO(minibatches=9999), zoo_toys.Stones, 100_000, self_play=True)
    assert "will not learn to play every side" in caplog.text


def test_a_game_that_only_claims_to_alternate_is_stopped():
    game = Rounds()
    game.alternates = True
    with pytest.raises(MatineeError, match="between a player's turns at step 1,"):
        matinee.train(PPO(hidden=(), rollout=8), game, 64, num_envs=8, eval_episodes=0)


def test_an_evaluation_opens_no_more_games_than_it_may():
    opened, agent = [], PPO(hidden=())

    def make():
        opened.append(zoo_toys.Stones())
        return opened[-1]

    with matinee.envs.make_env(zoo_toys.Stones) as game:
        (spec,) = game.specs.values()
    policy = Policy(agent.init_model(spec, jax.random.key(0)))
    counts = []
    for most in 2, 5:
        opened.clear()
        assert len(matinee.evaluate(policy, make, 40, num_envs=most).returns) == 40
        counts.append(len(opened))
    assert counts[1] - counts[0] == 3


def one_team():
    game = Lever()
    game.teams = dict.fromkeys(game.agents, 0)
    return game


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"self_play": True}, "needs a game with two teams"),
        (one_team, {"self_play": True}, "all agents of this game are on one"),
        (Hands(), {"self_play": {"team_change": 5}}, "team_change would be ignored"),
        (Hands(), {"self_play": {"windw": 5}}, "Did you mean 'window'"),
        (Hands(), {"self_play": "yes"}, "should be true, a SelfPlay"),
        (Hands(), {"num_envs": 3, "devices": 2}, "3 games cannot be shared"),
        (Hands(), {"parameters": {"x": 1}}, "takes no parameters"),
        (Hands(), {"env_args": {"x": 1}}, "not an instance"),
        (zoo_toys.Visitors, {}, "behaviours host, guest, whose spaces differ"),
        (zoo_toys.Stones, {"seeds": 2}, "one seed at a time"),
        (zoo_toys.Stones, {"grid": {"clip": [0.1, 0.2]}}, "Give the game by name"),
    ],
)
def test_mistakes_are_refused_before_training(env, settings, message):
    with pytest.raises(MatineeError, match=message):
        matinee.train(PPO(), env, **settings)
