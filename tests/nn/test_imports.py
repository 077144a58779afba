import subprocess
import sys

SCRIPT = """
import sys
from jaxsafe.nn import Embedding, LayerNorm, LinearAttention, ODESolution, cross_entropy
from jaxsafe import nn

assert "NeuralODE" in dir(nn) and not hasattr(nn, "NeuralOde")
assert "diffrax" not in sys.modules

from jaxsafe.nn import *

assert "diffrax" in sys.modules
assert NeuralODE is nn.NeuralODE is sys.modules["jaxsafe.nn.neural_ode"].NeuralODE
assert all(globals()[name].__name__ == name for name in nn.__all__)
"""


def test_only_the_neural_ode_loads_diffrax():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
