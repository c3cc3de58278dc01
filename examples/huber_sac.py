"""Change one loss: SAC with a Huber critic. Its extra output is logged like any other metric."""

from dataclasses import dataclass

import optax

import matinee
from matinee.agents import SAC


@dataclass(frozen=True, kw_only=True)
class HuberSAC(SAC):
    delta: float = 1.0

    def critic_loss(self, q, target):
        error = q - target
        loss = optax.huber_loss(error, delta=self.delta).sum(0)
        return loss, {"outliers": (abs(error) > self.delta).mean(0)}


if __name__ == "__main__":
    run = matinee.train(HuberSAC(delta=2.0), "Pendulum-v1", steps=6_000)
    print(f"Return {run.eval_return:.0f}; share of outliers {run.metrics[-1]['outliers']:.3f}")
