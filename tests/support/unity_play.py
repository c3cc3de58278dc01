"""Driving Unity environments from tests."""

import collections
import os
from pathlib import Path

import pytest

from matinee.envs import unity
from matinee.envs.settings import EnvSettings


def make(path=None, num_envs=1, **env_args):
    """An environment on free ports, even for an editor."""
    return unity.make(path, num_envs, EnvSettings(env_args={"port": 0, **env_args}))


def stand_in(name):
    """The path of one of the stand-in games, which are kept outside the project."""
    if not (folder := os.environ.get("MATINEE_UNITY_GAMES")):
        pytest.skip("needs the stand-in games: set MATINEE_UNITY_GAMES to their folder")
    return Path(folder) / name


def returns(env, policy, steps, seed=0):
    """The returns of finished episodes by behaviour. `policy(name, spec, decisions)` acts."""
    totals, finished, result = {}, collections.defaultdict(list), env.reset(seed)
    for _ in range(steps):
        for name, (lost, terminals, decisions) in result.items():
            for agent in lost:
                del totals[agent]
            for agent, reward in zip(terminals.agent, terminals.reward, strict=True):
                finished[name].append(totals.pop(agent) + reward)
            for row, agent in enumerate(decisions.agent):
                assert decisions.first[row] == (agent not in totals)
                totals[agent] = totals[agent] + decisions.reward[row] if agent in totals else 0.0
        actions = {name: policy(name, env.specs[name], r.decisions) for name, r in result.items()}
        result = env.step(actions)
    return finished


def echo_expert(name, spec, decisions):
    """The best policy in the fake game."""
    vector = decisions.observation[-1]
    return {"continuous": vector[:, :1], "discrete": vector[:, 1:].argmax(1, keepdims=True)}
