"""Train, evaluate and export."""

import matinee
from matinee.agents import PPO

run = matinee.train(PPO(), "CartPole-v1", steps=50_000, out="runs/quick_start")
print("Returns:", matinee.evaluate(run.policy, "CartPole-v1", episodes=5).returns)
print("Wrote", matinee.to_onnx(run.policy, "runs/quick_start/policy.onnx"))
