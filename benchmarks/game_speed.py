"""Agent steps per second in games with several agents, once all is compiled.

ippo:   JaxMARL's simple_spread, against a plain IPPO in one compiled function, on matched work.
agents: one game with 4 and with 40 agents, with and without the group critic.
builds: a Unity game with 1 and with 4 builds.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import matinee
from matinee.agents import PPO
from matinee.utils import Category, Real

TASK, GAMES, ROLLOUT, EPOCHS, MINIBATCHES = "MPE_simple_spread_v3", 16, 128, 4, 4
ROUNDS = 3
Clock = Callable[[], float]


def rate(clock: Clock, agent: PPO, env: Any, steps: int, **settings: Any) -> float:
    """Over all but the first fifth of a run."""
    marks: list[tuple[int, float]] = []
    settings |= {"callback": lambda row: marks.append((row["step"], clock()))}
    matinee.train(agent, env, steps, log_every=steps // 5, eval_episodes=0, quiet=True, **settings)
    return (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])


class Networks(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        def body(x: jax.Array) -> jax.Array:
            return nn.tanh(nn.Dense(64)(nn.tanh(nn.Dense(64)(x))))

        return nn.log_softmax(nn.Dense(5)(body(x))), nn.Dense(1)(body(x))[..., 0]


def plain_ippo_rate(clock: Clock, steps: int) -> float:
    import jaxmarl

    env, networks = jaxmarl.make(TASK), Networks()
    adam = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-3))
    size = GAMES * env.num_agents * ROLLOUT

    def joined(by_agent: dict[str, jax.Array]) -> jax.Array:
        return jnp.concatenate([by_agent[agent] for agent in env.agents])

    def loss(params: Any, batch: tuple) -> jax.Array:
        seen, action, old, advantage, target = batch
        logs, value = networks.apply(params, seen)
        ratio = jnp.exp(jnp.take_along_axis(logs, action[:, None], 1)[:, 0] - old)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
        return (0.5 * (value - target) ** 2 - gain + 0.01 * (jnp.exp(logs) * logs).sum(1)).mean()

    def descend(weights: tuple, batch: tuple) -> tuple:
        changes, moments = adam.update(jax.grad(loss)(weights[0], batch), weights[1])
        return (optax.apply_updates(weights[0], changes), moments), None

    def iterate(carry: tuple, key: jax.Array) -> tuple:
        weights, games = carry

        def step(games: tuple, key: jax.Array) -> tuple:
            seen, keys = joined(games[0]), jax.random.split(key, GAMES + 1)
            logs, value = networks.apply(weights[0], seen)
            action = jax.random.categorical(keys[0], logs)
            actions = dict(zip(env.agents, action.reshape(-1, GAMES), strict=True))
            *games, reward, done, _ = jax.vmap(env.step)(keys[1:], games[1], actions)
            log = jnp.take_along_axis(logs, action[:, None], 1)[:, 0]
            return tuple(games), (seen, action, log, value, joined(reward), joined(done))

        def earlier(later: tuple, row: tuple) -> tuple:
            (advantage, next_value), (value, reward, done) = later, row
            advantage = reward + 0.99 * ~done * (next_value + 0.95 * advantage) - value
            return (advantage, value), advantage

        def epoch(weights: tuple, key: jax.Array) -> tuple:
            order = jax.random.permutation(key, size).reshape(MINIBATCHES, -1)
            batches = jax.tree.map(lambda x: x.reshape(size, *x.shape[2:])[order], samples)
            return jax.lax.scan(descend, weights, batches)

        keys = jax.random.split(key, ROLLOUT + EPOCHS)
        games, rows = jax.lax.scan(step, games, keys[:ROLLOUT])
        last = networks.apply(weights[0], joined(games[0]))[1]
        advantage = jax.lax.scan(earlier, (0 * last, last), rows[3:], reverse=True)[1]
        samples = *rows[:3], advantage, advantage + rows[3]
        return (jax.lax.scan(epoch, weights, keys[ROLLOUT:])[0], games), None

    @jax.jit
    def train(key: jax.Array) -> Any:
        games = jax.vmap(env.reset)(jax.random.split(key, GAMES))
        params = networks.init(key, joined(games[0]))
        start = (params, adam.init(params)), games
        return jax.lax.scan(iterate, start, jax.random.split(key, steps // size))[0][0]

    compiled, began = train.lower(key := jax.random.key(0)).compile(), clock()
    jax.block_until_ready(compiled(key))
    return steps // size * size / (clock() - began)


class Crowd:
    """Each agent is to repeat the sign of its own first number. Its own cost is next to nothing."""

    def __init__(self, count: int) -> None:
        self.agents = [f"agent_{n}" for n in range(count)]
        self.observation_specs = dict.fromkeys(self.agents, Real(16))
        self.action_specs = dict.fromkeys(self.agents, Category(2))

    def reset(self, key: jax.Array) -> tuple:
        state = jax.random.uniform(key, (len(self.agents), 16)) - 0.5
        return state, dict(zip(self.agents, state, strict=True))

    def step(self, key: jax.Array, state: jax.Array, actions: dict[str, jax.Array]) -> tuple:
        hits = (state[:, 0] > 0) == jnp.array([actions[agent] for agent in self.agents])
        return *self.reset(key), dict(zip(self.agents, hits, strict=True)), False, {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="+", choices=["ippo", "agents", "builds"])
    parser.add_argument("--steps", type=int, default=1_000_000, help="a tenth as many for builds")
    parser.add_argument("--build", help="the path of the Unity build")
    parser.add_argument("--cpu-time", action="store_true", help="count this process's CPU seconds")
    flags = parser.parse_args()
    clock, steps = time.process_time if flags.cpu_time else time.perf_counter, flags.steps
    if "builds" in flags.names and not flags.build:
        parser.error("builds needs --build")
    if "ippo" in flags.names:
        # Like the other side, the classic agent does not normalise or steer its rate.
        agent = PPO.classic(rollout=ROLLOUT, epochs=EPOCHS, minibatches=MINIBATCHES, entropy=0.01)
        for _ in range(ROUNDS):
            ours = rate(clock, agent, f"jaxmarl:{TASK}", steps, num_envs=GAMES)
            theirs = plain_ippo_rate(clock, steps)
            print(f"matinee {ours:,.0f}, plain IPPO {theirs:,.0f}, ratio {ours / theirs:.2f}")
    for group_critic in (False, True) if "agents" in flags.names else ():
        agent = PPO(rollout=32, group_critic=group_critic)
        few, many = (rate(clock, agent, Crowd(n), steps, num_envs=16) for n in (4, 40))
        print(f"group_critic={group_critic}: 4 agents {few:,.0f}, 40 agents {many:,.0f}")
    for builds in (1, 4) if "builds" in flags.names else ():
        found = rate(clock, PPO(), f"unity:{flags.build}", steps // 10, num_envs=builds)
        print(f"{builds} builds: {found:,.0f}")
