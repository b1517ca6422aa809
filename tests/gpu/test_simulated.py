import re
import subprocess
import sys
from pathlib import Path

import simulated_gpu
from czsl_bench.plugins import registry

START = "import sys, pytest; from simulated_gpu import device; device.install(); sys.exit(pytest.main(sys.argv[1:]))"


def test_the_cases_pass_on_a_simulated_gpu(tmp_path):
    cases = Path(simulated_gpu.__file__).with_name("cases.py")
    line = [sys.executable, "-c", START, cases, "-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", "cases"]
    done = subprocess.run(line, capture_output=True, text=True, env=simulated_gpu.environment(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > len(registry.methods())
