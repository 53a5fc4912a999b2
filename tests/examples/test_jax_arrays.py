import re
import subprocess
import sys
from pathlib import Path

import pytest

import layerknn as lk

EXAMPLE = Path(__file__).parents[2] / "examples" / "jax_arrays.py"


@pytest.mark.slow
def test_a_jax_model_through_plain_arrays(tmp_path):
    # In a process of its own, because JAX's threads would make later forks unsafe.
    printed = subprocess.check_output([sys.executable, EXAMPLE, tmp_path], text=True)
    assert int(printed.split()[0]) < 60
    assert float(re.search(r"layerknn: (.*)", printed)[1]) > 0.9
    assert lk.Repository.open(tmp_path).layers == ("first", "second", "logits")
