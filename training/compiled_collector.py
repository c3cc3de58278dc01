"""Collecting blocks from JAX environments, as pure functions that run under any `jit`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..agents.agent import Agent, State
from ..envs.lanes import CompiledLanes
from ..utils.axes import Axis
from ..utils.block import Block
from ..utils.specs import Tree
from .keys import lane_keys


class Lanes(NamedTuple):
    """Where each environment stands between two blocks. The first axis is the lanes."""

    state: Tree
    observation: Tree
    mask: jax.Array
    memory: jax.Array
    episode_return: jax.Array  # so far
    episode_length: jax.Array


class Report(NamedTuple):
    """What a block does not tell an agent, [T, L]."""

    finished: jax.Array  # an episode ended here, and not by a fault
    scalars: dict[str, jax.Array]  # its return, length and own figures, where `finished`
    fault: jax.Array  # as in `Step`


def start_lanes(env: CompiledLanes, state: State, key: jax.Array, num_envs: int) -> Lanes:
    memory = jnp.asarray(state.model.network.blank_inputs(num_envs)[2])
    so_far = jnp.zeros(num_envs), jnp.zeros(num_envs, jnp.int32)
    return Lanes(*env.reset(lane_keys(key, num_envs)), memory, *so_far)


def collect(
    agent: Agent,
    env: CompiledLanes,
    state: State,
    lanes: Lanes,
    key: jax.Array,
    axis: Axis = None,
    batch_axis: str | None = None,
) -> tuple[Lanes, Block, Report]:
    """Take `agent.rollout` steps in every lane.

    `axis` names the devices under `shard_map`, and `batch_axis` the seeds under `vmap`.
    """
    steps = agent.rollout
    assert steps, "Call agent.resolve(spec, num_envs) first."

    def draw(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        keys = jax.random.split(key, steps + 1)
        return agent.noise(state, keys[0], steps), keys[1:]

    def take_step(lanes: Lanes, random: tuple[jax.Array, jax.Array]) -> tuple[Lanes, tuple]:
        noise, keys = random
        action, extras, memory = agent.act(
            state, lanes.observation, lanes.mask, lanes.memory, noise
        )
        env_action = state.model.layout.to_environment(action)
        env_state, step = env.step(keys, lanes.state, env_action, batch_axis)
        row = Block(
            observation=lanes.observation,
            mask=lanes.mask,
            memory=lanes.memory,
            action=action,
            extras=extras,
            reward=step.reward,
            next_observation=step.next_observation,
            next_mask=step.next_mask,
            discount=step.discount,
            cut=step.ended,
            first=lanes.episode_length == 0,
            valid=step.valid,
        )
        earned, length = lanes.episode_return + step.reward, lanes.episode_length + 1
        scalars = {f"episode/{name}": value for name, value in step.scalars.items()}
        scalars |= {"episode_return": earned, "episode_length": length}
        lanes = Lanes(
            env_state,
            step.observation,
            step.mask,
            jnp.where(step.ended[:, None], 0, memory),
            jnp.where(step.ended, 0, earned),
            jnp.where(step.ended, 0, length),
        )
        return lanes, (row, scalars, step.fault)

    random = jax.vmap(draw, out_axes=1)(lane_keys(key, len(lanes.memory), axis))
    lanes, (block, scalars, fault) = jax.lax.scan(take_step, lanes, random)
    return lanes, block, Report(block.cut & block.valid, scalars, fault)
