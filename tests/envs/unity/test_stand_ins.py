"""Against games that were written apart from this project, on ML-Agents' own schema."""

import numpy as np
import pytest
from unity_play import make, returns, stand_in

from matinee.envs import unity


def forager(name, spec, decisions):
    if name == "Scout":
        return {"continuous": decisions.observation[0]}
    image, vector = decisions.observation
    lit = image / spec.observation[0].scale
    rows, ripe, hungry = np.arange(len(lit)), *vector[:, 1:3].T.astype(int)
    kind = lit.sum((1, 2)).reshape(-1, 2, 3)[rows, ripe].argmax(1)
    assert decisions.mask[rows, kind].all() and decisions.mask[rows, 3 + hungry].all()
    bush, places = lit.sum(3), (np.arange(20) + 0.5) / 10 - 1
    centre = np.stack([bush.sum(1) @ places, bush.sum(2) @ places], 1) / 72
    return {"continuous": centre, "discrete": np.stack([kind, hungry], 1)}


@pytest.mark.parametrize(
    ("communicator", "package"),
    [
        ("1.0.0", "1.0.8"),
        ("1.1.0", "1.4.0"),
        ("1.2.0", "1.6.0"),
        ("1.3.0", "1.7.2"),
        ("1.5.0", "2.3.0-exp.3"),
        ("1.5.0", "3.0.0"),
        # The oldest communicator makes this game send its images as floats.
        ("1.0.0", "3.0.0"),
        ("1.0.0", "4.0.1"),
    ],
)
def test_a_scripted_policy_reaches_the_best_return_in_forage(communicator, package):
    flags = ["--communicator", communicator, "--package", package]
    with make(stand_in("Forage"), game_args=flags, parameters={"reach": 0.5}) as env:
        scores = returns(env, forager, 160)
    assert len(scores["Forage"]) > 18 and np.allclose(scores["Forage"], 20, atol=1e-4)
    assert scores["Scout"] and np.allclose(scores["Scout"], 10, atol=1e-4)
    assert set(env.drain_statistics()["Forage/Reach"].values) == {0.5}


def test_masks_samplers_and_several_games():
    forbidden = []

    def last_allowed(name, spec, decisions):  # the game dies of a forbidden choice
        action, mask = forager(name, spec, decisions), decisions.mask
        if name == "Forage":
            forbidden.append((~mask).sum())
            action["discrete"] = np.stack([2 - mask[:, 2::-1].argmax(1), mask[:, 4]], 1)
        return action

    reach = unity.MultiRange(intervals=[(1, 2), (5, 6)])
    with make(stand_in("Forage"), 2, parameters={"reach": reach}, max_restarts=0) as env:
        returns(env, last_allowed, 40)
    draws = env.drain_statistics()["Forage/Reach"].values
    assert sum(forbidden) > 50
    assert set(map(int, draws)) == {1, 5} and len(set(draws)) == len(draws)


def test_both_teams_get_their_own_actions_in_duel():
    def team_one_pulls_hardest(name, spec, decisions):
        grips = decisions.observation[0][:, :3]
        return {"discrete": np.where(decisions.team, grips.argmax(1), grips.argmin(1))[:, None]}

    with make(stand_in("Duel")) as env:
        assert returns(env, team_one_pulls_hardest, 11) == {"Duel": [-1] * 8 + [1] * 8}


def test_a_crashing_game_is_restarted_until_the_limit():
    options = {"game_args": ["--crash-after", "100"], "max_restarts": 1, "restart_period": 0}
    with make(stand_in("Forage"), **options) as env:
        scores = returns(env, forager, 190)["Forage"]
        assert env.restarts == 1 and len(scores) > 18 and np.allclose(scores, 20, atol=1e-4)
        with pytest.raises(unity.GameFailed, match=r"exit code 3.*max_restarts"):
            for _ in range(100):
                env.reset()


def test_a_game_that_quits():
    with make(stand_in("Forage"), game_args=["--quit-after", "9"]) as env:
        with pytest.raises(unity.GameQuit):
            returns(env, forager, 20)
        assert env.restarts == 0
