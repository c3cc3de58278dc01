import functools
import gc
import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest

# Through the environment, so that the processes that tests start are set up alike.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.02")
# Most of a test's time is compilation, which this shortens.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="matinee-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
_home = tempfile.TemporaryDirectory(prefix="matinee-tests-")
os.environ["XDG_CONFIG_HOME"] = _home.name  # for the key that signs runs
gc.set_threshold(50_000, 20, 20)  # tracing makes many objects that JAX's caches keep

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of reference files that is kept outside the project."""
    folder = Path(os.environ.get("MATINEE_SHARED", Path(__file__).parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip("needs the reference files: set MATINEE_SHARED to their folder")
    return folder


@pytest.fixture
def unoptimized(monkeypatch):
    """Halves the cost of a tiny run, which is nearly all compilation."""
    import jax

    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True)
def _unoptimized_where_nothing_trains(request):
    """Tests of single functions spend their time in XLA. Those of whole runs keep its optimiser."""
    is_of_functions = request.path.parent.name in ("agents", "envs", "export", "networks", "utils")
    if is_of_functions and request.path.stem != "test_exploration":
        request.getfixturevalue("unoptimized")


@pytest.fixture(params=["cpu", "gpu"])
def platform(request):
    """Runs a test with a CPU's programs and defaults, and again with a GPU's."""
    from matinee.utils import assume_platform

    with assume_platform(request.param):
        yield request.param


@pytest.fixture
def as_on_gpu():
    from matinee.utils import assume_platform

    with assume_platform("gpu"):
        yield


@pytest.fixture
def compiled():
    """The names of the functions that are compiled during a test."""
    import jax

    names = []

    def listen(event, *_, fun_name=None, **__):
        if event.endswith("/backend_compile_duration"):  # even if the disk's cache has it
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """`finished(agent)` is a tiny run in `run_toys.Gauge`. It is made once; do not change it."""
    import run_toys

    @functools.cache
    def run(agent):
        return run_toys.train(tmp_path_factory.mktemp(agent), agent, checkpoint_every=64)

    return lambda agent="ppo": run(agent)


@pytest.fixture
def copied(finished, tmp_path):
    """The folder of the finished PPO run, to do with as a test likes."""
    return shutil.copytree(finished().folder, tmp_path / "copy")
