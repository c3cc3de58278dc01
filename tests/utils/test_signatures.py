"""Users' annotations may name types that only a type checker imports."""

import contextlib
import functools
from typing import TYPE_CHECKING

import flax.linen as nn
import gymnasium
import jax
import pytest

from matinee import MatineeError, make_env
from matinee.agents import PPO
from matinee.envs import source_of
from matinee.storage.fingerprint import fingerprint
from matinee.utils import Category, EnvSpec, Real

if TYPE_CHECKING:
    from gymnasium import Env
    from jax import Array


def cart(steps=5, render_mode=None) -> Env:
    return gymnasium.make("CartPole-v1", max_episode_steps=steps, render_mode=render_mode)


class Narrow(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        return nn.Dense(7)(x)


def test_an_environment_function_opens_and_has_a_fingerprint():
    with contextlib.closing(make_env(cart)) as lanes:
        assert lanes.spec.observation.shape == (4,)
    assert source_of(cart).video_args == {"render_mode": "rgb_array"}
    assert fingerprint(functools.partial(cart, 3)) != fingerprint(functools.partial(cart, 4))


def test_workers_say_how_to_send_such_a_function():
    def local() -> Env:
        return cart()

    with pytest.raises(MatineeError, match=r"'Env' is not defined.*from __future__"):
        make_env(local, 2, workers=2)


def test_an_encoder_is_called():
    spec = EnvSpec(Real(3), Category(2))
    model = jax.eval_shape(lambda: PPO(encoder=Narrow()).init_model(spec, jax.random.key(0)))
    assert (3, 7) in [x.shape for x in jax.tree.leaves(model.params)]
