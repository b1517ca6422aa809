"""A real local Ray whose start goes wrong."""

import subprocess
import sys

from support import SANDBOX, needs_sandbox

SCRIPT = """
import time
import psutil
from czsl_bench.errors import UserError
from czsl_bench.launch import cluster, slow_start
from czsl_bench.launch.resources import Node

wait_for, tries = slow_start._wait_for, []

def lose_the_first_raylet(node):
    tries.append(node._ray_params.runtime_env_agent_port)
    if len(tries) == 1:
        node.all_processes["raylet"][0].process.kill()
    wait_for(node)

slow_start._wait_for = lose_the_first_raylet
with cluster.connected(None, Node(16, 0, 4e9)):
    time.sleep(0.5)
    lines = [" ".join(child.cmdline()) for child in psutil.Process().children(True) if child.status() != "zombie"]
    idle = [line for line in lines if line.startswith("ray::IDLE") or "--worker-launch" in line]
    print([bool(port) for port in tries], len(idle))

def never(*_, **__):
    raise Exception("The current node timed out during startup.")

cluster._init = never
try:
    cluster._start(Node(1, 0, 4e9), "")
except UserError as error:
    print(error)
"""


@needs_sandbox
def test_ray_gets_a_second_try_starts_no_idle_worker_and_fails_with_a_message():
    done = subprocess.run([*SANDBOX, sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=200)
    started, refused = done.stdout.splitlines()
    assert started == "[False, True] 0", done.stderr
    assert refused.startswith("Ray did not start on this machine: The current node timed out")
