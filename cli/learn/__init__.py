"""`matinee learn`: the YAML and flags of mlagents-learn, translated onto PPO and SAC."""

from .flags import read_flags


def main(arguments: list[str]) -> None:
    path, overrides = read_flags(arguments)

    from .config import read_config
    from .launch import launch

    launch(read_config(path, overrides))
