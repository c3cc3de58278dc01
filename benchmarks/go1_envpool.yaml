# What PPO chooses on a GPU for 10M steps of Go1, on EnvPool's port of that task, which a CPU runs
# quickly. A GPU would collect each 16,384 steps from 1,024 environments, but these 256 already
# take 14 GB of memory.
agent: ppo
env: envpool:Go1JoystickFlatTerrain-v1
privileged: [privileged_state]
steps: 10_000_000
log_every: 262_144
eval_episodes: 0
num_envs: 256
rollout: 64
epochs: 4
minibatches: 16
hidden: [512, 256, 128]
activation: swish
learning_rate: 5e-4
gamma: 0.97
gae_lambda: 0.95
entropy: 0.01
initial_std: 0.3
