"""One library on one workload, in a process of its own: `python contestants.py NAME WORKLOAD`.

Each makes one pass to warm up and is timed over two more, then prints a line of JSON. A third
argument, `smoke`, shrinks the work until a CPU gets through it in seconds.
"""

import json
import sys
import tempfile
import time
import tomllib
from contextlib import nullcontext
from pathlib import Path
from typing import Any

WORKLOADS = tomllib.loads(Path(__file__).with_name("workloads.toml").read_text(encoding="utf-8"))
PASSES = 3


def shrunk(work: dict[str, Any]) -> dict[str, Any]:
    small = work | {"num_envs": min(work["num_envs"], 2), "rehearses": True}
    small |= {"seeds": 2} if "seeds" in work else {}
    settings = work["settings"]
    steps = 2 * small["num_envs"] * settings.get("rollout", settings.get("warmup"))
    return small | {"steps": steps}


def run_matinee(work: dict[str, Any]) -> dict[str, Any]:
    import jax

    import matinee

    agent = getattr(matinee.agents, work["agent"].upper()).classic(**work["settings"])
    stamps = {}
    platform = matinee.utils.assume_platform("gpu") if work.get("rehearses") else nullcontext()
    with tempfile.TemporaryDirectory() as folder, platform:
        result = matinee.train(
            agent,
            work["env"],
            PASSES * work["steps"],
            num_envs=work["num_envs"],
            seeds=work.get("seeds"),
            eval_episodes=0,
            # Thousands of run folders would time the disk, which no peer writes to.
            out=folder if work.get("seeds", 1) <= 100 else None,
            quiet=True,
            callback=lambda row: stamps.update({row["step"]: time.time()}),
        )
    run = result[0] if isinstance(result, list) else result
    warm, end = min(step for step in stamps if step >= work["steps"]), max(stamps)
    learning = warm - work["settings"].get("warmup", 0)
    updates = {row["step"]: row["updates"] for row in run.metrics}
    weights = {k: v for k, v in run.policy.model.params.items() if k != "log_temperature"}
    return {
        "rate": (end - warm) / (stamps[end] - stamps[warm]),
        "ready": stamps[warm] - learning * (stamps[end] - stamps[warm]) / (end - warm),
        "weights": sum(x.size for x in jax.tree.leaves(weights)),
        "updates_per_step": (updates[end] - updates[warm]) / (end - warm),
    }


def time_passes(one_pass: Any, steps: int, warmup: int = 0) -> dict[str, Any]:
    one_pass()
    warm = time.time()
    for _ in range(PASSES - 1):
        one_pass()
    seconds = (time.time() - warm) / (PASSES - 1)
    return {"rate": steps / seconds, "ready": warm - seconds * (1 - warmup / steps)}


def run_rejax(work: dict[str, Any]) -> dict[str, Any]:
    import jax
    import rejax

    given, steps = work["settings"], work["steps"]
    options = {"env": work["env"].partition(":")[2], "num_envs": work["num_envs"]}
    options |= {"total_timesteps": steps, "eval_freq": steps, "skip_initial_evaluation": True}
    network = {"activation": given["activation"]}
    if work["agent"] == "ppo":
        options |= {"num_steps": given["rollout"], "num_minibatches": given["minibatches"]}
        options |= {"num_epochs": given["epochs"], "max_grad_norm": 0.5}
        network["hidden_layer_sizes"] = given["hidden"]
    else:
        # Its sampling reads the whole buffer, so it is given the smallest that will do.
        options |= {"buffer_size": steps, "fill_buffer": 0, "batch_size": given["batch"]}
        options |= {"num_epochs": given["updates_per_step"], "hidden_layer_sizes": given["hidden"]}
    algorithm = getattr(rejax, work["agent"].upper()).create(agent_kwargs=network, **options)
    train = algorithm.replace(eval_callback=lambda *_: ()).train
    seeds = work.get("seeds")
    keys = jax.random.split(jax.random.PRNGKey(0), seeds) if seeds else jax.random.PRNGKey(0)
    compiled, states = jax.jit(jax.vmap(train) if seeds else train), []
    result = time_passes(lambda: states.append(jax.block_until_ready(compiled(keys))[0]), steps)
    weights = jax.tree.leaves((states[-1].actor_ts.params, states[-1].critic_ts.params))
    return result | {
        "weights": sum(x.size for x in weights) // (seeds or 1),
        "updates_per_step": int(states[-1].critic_ts.step.max()) / steps,
    }


def run_sb3(work: dict[str, Any]) -> dict[str, Any]:
    import stable_baselines3
    import torch

    activation = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[work["settings"]["activation"]]
    options: dict[str, Any] = {"activation_fn": activation}
    if "encoder" in work["settings"]:
        from torch_impala import TorchImpala

        options["features_extractor_class"] = TorchImpala
    model, result = run_baselines(stable_baselines3, work, options)
    learned = [x for name, x in model.policy.named_parameters() if "target" not in name]
    optimizer = (model.policy if work["agent"] == "ppo" else model.critic).optimizer
    return result | {
        "weights": sum(x.numel() for x in learned),
        "updates_per_step": per_step(int(next(iter(optimizer.state.values()))["step"]), work),
    }


def run_sbx(work: dict[str, Any]) -> dict[str, Any]:
    import jax
    import sbx

    activation = getattr(jax.nn, work["settings"]["activation"])
    model, result = run_baselines(sbx, work, {"activation_fn": activation})
    critic = model.policy.vf_state if work["agent"] == "ppo" else model.policy.qf_state
    weights = jax.tree.leaves((model.policy.actor_state.params, critic.params))
    return result | {
        "weights": sum(x.size for x in weights),
        "updates_per_step": per_step(int(critic.step), work),
    }


def run_baselines(library: Any, work: dict[str, Any], options: dict[str, Any]) -> tuple:
    import gymnasium
    from stable_baselines3.common.env_util import make_vec_env

    given, name = work["settings"], work["env"].partition(":")[2]
    env = make_vec_env(lambda: gymnasium.make(name), work["num_envs"], seed=0)
    if work["agent"] == "ppo":
        batch = work["num_envs"] * given["rollout"] // given["minibatches"]
        settings = {"n_steps": given["rollout"], "n_epochs": given["epochs"], "batch_size": batch}
    else:
        settings = {"batch_size": given["batch"], "gradient_steps": given["updates_per_step"]}
        settings |= {"learning_starts": given["warmup"], "buffer_size": given["capacity"]}
    model = getattr(library, work["agent"].upper())(
        "CnnPolicy" if "encoder" in given else "MlpPolicy",
        env,
        policy_kwargs=options | {"net_arch": given["hidden"]},
        **settings,
    )
    steps, warmup = work["steps"], given.get("warmup", 0)
    return model, time_passes(lambda: model.learn(steps, reset_num_timesteps=False), steps, warmup)


def per_step(updates: int, work: dict[str, Any]) -> float:
    return updates / (PASSES * work["steps"] - work["settings"].get("warmup", 0))


if __name__ == "__main__":
    name, workload, *smoke = sys.argv[1:]
    chosen = shrunk(WORKLOADS[workload]) if smoke else WORKLOADS[workload]
    measured = globals()[f"run_{name}"](chosen)
    print(json.dumps(measured | {"rate": measured["rate"] * chosen.get("seeds", 1)}))
