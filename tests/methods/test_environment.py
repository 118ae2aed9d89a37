import os
import subprocess
import sys

SCRIPT = """
import os
from peft import BOFTConfig
from lexp.methods.saved import adapt
from support.models import tiny_model

adapt(tiny_model(), BOFTConfig(boft_block_size=4, target_modules=["q_proj"]))
print(os.environ.get("CXX"))
"""


def test_boft_leaves_the_compiler_as_it_was():
    """In a process of its own, since PEFT tries its build only once."""
    environment = os.environ | {"CXX": "my-c++", "PYTHONPATH": os.pathsep.join(sys.path)}
    ran = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=True)
    assert ran.stdout.split()[-1] == "my-c++"
