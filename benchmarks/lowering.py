"""Lower each agent's training loop for CUDA and TPU, and report its cost on 1 and 8 CPU devices.

No accelerator is needed. FLOPs are XLA's count for one pass through each loop's body.
"""

import jax

import matinee
from matinee.agents import PPO, SAC
from matinee.training import RunSettings
from matinee.training.compiled_engine import CompiledEngine
from matinee.training.devices import resolve

ENVIRONMENTS = 64

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    env = matinee.make_env("matinee:Courier")
    print("| Agent | Devices | Lowered for | MFLOP per device | Peak MB per device |")
    print("|---" * 5 + "|")
    for unresolved in (PPO(rollout=128), SAC()):
        for devices in (1, 8):
            chosen = resolve(unresolved, env.spec, RunSettings(devices=devices), ENVIRONMENTS)
            engine = CompiledEngine(chosen[0], env, *chosen[1:])
            arguments = engine.placed_shapes(), *engine.arguments(1, 0)
            platforms = [
                jax.export.export(engine.loop, platforms=[name])(*arguments).platforms[0]
                for name in ("cuda", "tpu")
            ]
            compiled = engine.loop.lower(*arguments).compile()
            memory = compiled.memory_analysis()
            peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
            peak += memory.output_size_in_bytes - memory.alias_size_in_bytes
            print(
                f"| {type(unresolved).__name__} | {devices} | {', '.join(platforms)} "
                f"| {compiled.cost_analysis()['flops'] / 1e6:,.1f} | {peak / 1e6:,.1f} |"
            )
