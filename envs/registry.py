"""The table of simulators. It is plain data, so reading it imports none of them."""

from typing import Any, Literal, NamedTuple

type Kind = Literal["compiled", "host", "agents"]


class Simulator(NamedTuple):
    """One line of `SIMULATORS`. docs/environments.md shows how to add one.

    Its module has two functions, which return one Gymnasium environment (for the kind "host") or
    one `JaxEnv` (for "compiled"):

    - `maker(task, num_envs, settings)` gives a function that makes the task from the `env_args`;
    - `adapt(instance)` converts an environment of one of `packages`.

    If the simulator is `batched`, they are `make(task, num_envs, settings)` and
    `adapt(instance, settings, owned)` instead, and return the finished lanes.
    """

    prefix: str | None  # of its names, as in "brax:ant"; None if it has only instances
    kind: Kind
    module: str  # its adapter; a name that begins with a dot lies within `matinee.envs`
    packages: tuple[str, ...] = ()  # it adapts instances of the classes from these, and subclasses
    batched: bool = False  # it steps many environments at once by itself
    needs_render_mode: bool = False  # it draws only if made with render_mode="rgb_array"
    # What follows the prefix: a task, a task with perhaps a module before it, a module, or a path.
    names: Literal["task", "module:task", "module", "program"] = "task"


# An instance belongs to the first line that has one of its classes.
# fmt: off
SIMULATORS: list[Simulator] = [
    Simulator("envpool", "host", ".host.envpool", ("envpool",), batched=True, needs_render_mode=True),  # noqa: E501
    Simulator(None, "host", ".host.gymnasium_vectors", ("gymnasium.vector",), batched=True),
    Simulator("gymnasium", "host", ".host.gymnasium_envs", ("gymnasium.core",), needs_render_mode=True, names="module:task"),  # noqa: E501
    Simulator("dm_control", "host", ".host.dm_env"),
    Simulator("playground", "compiled", ".compiled.playground", ("mujoco_playground",)),
    Simulator("brax", "compiled", ".compiled.brax", ("brax",)),
    Simulator("gymnax", "compiled", ".compiled.gymnax", ("gymnax",)),
    Simulator("craftax", "compiled", ".compiled.craftax", ("craftax",)),
    Simulator("jumanji", "compiled", ".compiled.jumanji", ("jumanji",)),
    Simulator("navix", "compiled", ".compiled.navix", ("navix",)),
    Simulator("matinee", "compiled", ".tasks"),
    Simulator("unity", "agents", ".unity.environment", (f"{__package__}.unity.environment",), batched=True, names="program"),  # noqa: E501
    Simulator("pettingzoo", "agents", ".games.pettingzoo", ("pettingzoo",), batched=True, needs_render_mode=True, names="module"),  # noqa: E501
    Simulator("pgx", "agents", ".games.pgx", ("pgx",), batched=True),
    Simulator("jaxmarl", "agents", ".games.jaxmarl", ("jaxmarl",), batched=True),
]
# fmt: on
_JAX_ENV = ("observation_spec", "action_spec", "reset", "step")
_JAX_GAME = ("agents", "observation_specs", "action_specs", "reset", "step")
JAX_GAMES = Simulator(None, "agents", ".games.rules", batched=True)


def by_prefix() -> dict[str, Simulator]:
    return {simulator.prefix: simulator for simulator in SIMULATORS if simulator.prefix}


def split_name(name: str) -> tuple[Simulator, str]:
    """The simulator and what follows its prefix. A name without one is Gymnasium's."""
    (prefix, colon, rest), known = name.partition(":"), by_prefix()
    return (known[prefix], rest) if colon and prefix in known else (known["gymnasium"], name)


def simulator_of(instance: Any) -> Simulator | None:
    # gymnax.make returns the pair (environment, parameters).
    is_pair = type(instance) is tuple and bool(instance)
    for simulator in SIMULATORS:
        if is_pair and simulator.kind != "compiled":
            continue
        if comes_from(instance[0] if is_pair else instance, *simulator.packages):
            return simulator
    if all(hasattr(instance, name) for name in _JAX_GAME):
        return JAX_GAMES
    # These two are known by their methods: a `JaxEnv` has no base class, and wrappers of dm_env
    # environments often only imitate theirs.
    if callable(getattr(instance, "action_spec", None)) and not isinstance(instance, type):
        return by_prefix()["dm_control"]
    return by_prefix()["matinee"] if all(hasattr(instance, name) for name in _JAX_ENV) else None


def comes_from(instance: Any, *packages: str) -> bool:
    """Whether one of its classes is defined in these packages, which need not be installed."""
    starts = tuple(f"{package}." for package in packages)
    return any(f"{kind.__module__}.".startswith(starts) for kind in type(instance).__mro__)
