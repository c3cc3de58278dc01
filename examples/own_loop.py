"""A training loop of your own, under your own `jit` and `vmap`."""

import jax

import matinee
from matinee.agents import PPO
from matinee.training import collect, start_lanes

ENVIRONMENTS, ITERATIONS = 16, 20
env = matinee.make_env("matinee:Courier")
agent = PPO().resolve(env.spec, ENVIRONMENTS)


def train(key):
    init_key, reset_key, key = jax.random.split(key, 3)
    state = agent.init(env.spec, init_key, ENVIRONMENTS)
    lanes = start_lanes(env, state, reset_key, ENVIRONMENTS)

    def iterate(carry, index):
        state, lanes = carry
        collect_key, learn_key = jax.random.split(jax.random.fold_in(key, index))
        lanes, block, _ = collect(agent, env, state, lanes, collect_key)
        state, _ = agent.learn(state, block, learn_key, progress=index / ITERATIONS)
        return (state, lanes), block.reward.mean()

    return jax.lax.scan(iterate, (state, lanes), jax.numpy.arange(ITERATIONS))[1]


rewards = jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(0), 2))
print("Reward per step of each seed, first:", rewards[:, 0], "and last:", rewards[:, -1])
