"""Three learning rates with two seeds each, as one compiled program, and a page to compare them."""

import matinee
from matinee.agents import PPO

rates = [1e-4, 1e-4, 1e-3, 1e-3, 1e-2, 1e-2]
runs = matinee.train(
    PPO(), "matinee:Courier", steps=30_000, sweep={"learning_rate": rates}, out="runs/sweep"
)
for rate, run in zip(rates, runs, strict=True):
    print(f"Learning rate {rate:g}, seed {run.seed}: {run.eval_return:.1f}")
matinee.training.write_report(["runs/sweep"], "runs/sweep.html")
