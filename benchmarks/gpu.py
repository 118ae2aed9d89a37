"""Run the tests marked `gpu`, then a benchmark on random weights and generated data, in under 9 minutes.

It needs no network and no installed lexp: only pytest, torch, Lightning, Transformers and PEFT.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_IN_ALL_SEC, _TESTS_SEC = 525, 200


def run(what: str, arguments: list[str], seconds: float) -> int:
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    try:
        command = [sys.executable, "-u", *arguments]
        return subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        print(f"\n{what} ran out of time after {seconds:.0f} s. The rest did not run.")
        return 1


def main() -> int:
    end = time.monotonic() + _IN_ALL_SEC
    tests = run("The tests", ["-m", "pytest", "-m", "gpu", "-q", "-rsf", "--skip-missing", "tests"], _TESTS_SEC)
    left = end - time.monotonic()
    return run("The benchmark", ["benchmarks/gpu_speed.py", f"--seconds={left:.0f}", *sys.argv[1:]], left) or tests


if __name__ == "__main__":
    sys.exit(main())
