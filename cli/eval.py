"""`matinee eval`."""

import json
from pathlib import Path

from ..training.settings import RunSettings
from ..utils.errors import MatineeError
from .flags import Parser


def main(arguments: list[str]) -> None:
    parser = Parser("eval", usage="%(prog)s DIR [flags]")
    parser.add_argument("folder", type=Path, metavar="DIR", help="the run folder")
    parser.add_argument("--episodes", type=int, default=20, metavar="N", help="default: 20")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    parser.add_argument("--best", action="store_true", help="the best policy, not the latest")
    parser.add_argument("--sample", action="store_true", help="sample actions, as in training")
    parser.add_argument("--json", action="store_true", help='print {"returns": [...], ...}')
    parser.add_argument("--video", metavar="FILE", help="record an episode as .gif or .mp4")
    parser.add_argument("--env", help="another environment than the run's")
    parser.add_agent_flag()
    parser.add_settings("the environment", RunSettings, ("env_args", "max_episode_steps"))
    flags = parser.read(arguments)

    from ..training.config import build_settings
    from ..training.evaluation import evaluate
    from ..training.folder import read_config
    from ..training.loading import load
    from ..training.runtime import prepare_jax

    prepare_jax()
    policy = load(flags["folder"], flags.get("agent"), best="best" in flags)
    config = read_config(flags["folder"])
    for flag, name in {"env": "eval_env", "env_args": "eval_env_args"}.items():
        if flag in flags:
            config |= {"eval_env_args": None, name: flags[flag]}
    if config.get("eval_env") is not None:  # the training environment plays no part
        config |= {"env": config["eval_env"], "env_args": {}}
    if isinstance(config["env"], dict):
        raise MatineeError("This run's environment was Python code. Name one with --env.")
    if "max_episode_steps" in flags:
        config["max_episode_steps"] = flags["max_episode_steps"]
    env, settings = build_settings(config)
    result = evaluate(
        policy,
        env,
        flags["episodes"],
        seed=flags["seed"],
        deterministic="sample" not in flags,
        video=flags.get("video"),
        **settings.for_eval_env,
    )
    mean, std = result.returns.mean(), result.returns.std()
    if "json" in flags:
        lists = {"returns": result.returns.tolist(), "lengths": result.lengths.tolist()}
        print(json.dumps(lists | {"mean": mean, "std": std}))
    else:
        print(f"Return {mean:,.2f}, deviation {std:,.2f}, over {len(result.returns)} episodes")
