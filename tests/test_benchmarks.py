import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_gpu_benchmark_gets_through_a_rehearsal():
    script = Path(__file__).parents[1] / "benchmarks" / "gpu_speed.py"
    done = subprocess.run([sys.executable, script, "--rehearse"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("tokens/s") == 2 * 3 + 4 * 2
