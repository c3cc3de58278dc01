import subprocess
import sys

SCRIPT = """
import random
import numpy as np

random.seed(1)
np.random.seed(1)
from matinee.agents import PPO, SAC

assert random.random() == random.Random(1).random()
assert np.random.rand() == np.random.RandomState(1).rand()
"""


def test_importing_the_agents_leaves_the_global_generators_alone():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
