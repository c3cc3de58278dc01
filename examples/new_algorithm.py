"""A new algorithm: advantage-weighted regression (Peng et al., arXiv 1910.00177), on-policy.

It defines `learn`, and so has every space, seeds, devices, resume and export. From this folder:

    matinee train matinee:Courier --agent new_algorithm:AWR --temperature 0.5
"""

from dataclasses import dataclass
from typing import Annotated

import jax.numpy as jnp

import matinee
from matinee.agents import Agent, Loss, generalized_advantages, repeat
from matinee.networks.actor_critic import next_memory
from matinee.utils.axes import moments, shares
from matinee.utils.settings import SWEEPABLE


@dataclass(frozen=True, kw_only=True)
class AWR(Agent):
    learning_rate: Annotated[float, SWEEPABLE] = 3e-3
    temperature: Annotated[float, SWEEPABLE] = 1.0
    """Lower values imitate only the best actions."""
    epochs: int = 8
    """Gradient steps on each rollout."""

    def learn(self, state, block, key, progress=0.0, axis=None):
        now = state.model.features(block.observation, block.memory)
        then = state.model.features(block.next_observation, next_memory(now))
        value, next_value = state.model.value(now[1]), state.model.value(then[1])
        marks = self.gamma * block.discount, block.cut, block.valid
        advantage = generalized_advantages(block.reward, *marks, value, next_value, 0.95)
        weights = shares(block.valid, axis)
        mean, variance = moments(advantage, weights, axis)
        score = (advantage - mean) / jnp.sqrt(variance + 1e-8)
        preference = jnp.minimum(jnp.exp(score / self.temperature), 20)

        def loss(model):
            load = jnp.roll(block.cut, 1, axis=0)  # with memory, each lane is one sequence
            actor, critic = model.features(block.observation, block.memory, load)
            log_prob = model.distribution(actor, block.mask).log_prob(block.action).sum(-1)
            value_loss = (model.value(critic) - (value + advantage)) ** 2
            return Loss(value_loss - preference * log_prob, {"value_loss": value_loss})

        def update(state, _):
            return self.descend(state, loss, weights, progress, axis)

        state, metrics = repeat(update, state, self.epochs, axis)
        model = state.model.observe(block.observation, block.valid, axis)
        return state.replace(model=model), metrics


if __name__ == "__main__":
    matinee.train(AWR(), "matinee:Courier", steps=100_000, seeds=2, out="runs/awr")
    for run in matinee.resume("runs/awr", steps=200_000, agent=AWR):
        print(f"Seed {run.seed}: {run.eval_return:.1f}")
    matinee.to_onnx(matinee.load("runs/awr/seed-0", AWR), "runs/awr.onnx")
