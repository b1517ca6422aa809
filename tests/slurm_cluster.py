"""A real Slurm cluster of two nodes on this machine. It needs root.

Each host is a network namespace, and no host has a route to the outside. All daemons and jobs are in one process
namespace, whose first process is this file run as a program, so they all end when it does.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter")
ADDRESSES = {"login": "198.51.100.1", "first": "198.51.100.2", "second": "198.51.100.3"}  # a range for examples
NODES = ("first", "second")
CONFIGURATION = """\
ClusterName=czsl
SlurmctldHost=login
SlurmUser=root
StateSaveLocation={folder}
SlurmctldPidFile={folder}/login.pid
SlurmctldLogFile={folder}/login.log
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
SlurmdSpoolDir={folder}/%n
# The nodes use no control groups, and may claim more cores and memory than the machine has.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
MpiDefault=none
KillWait=5
# A requeued job waits until its old credentials have expired, which by default takes two minutes.
AuthInfo=cred_expire=10
SchedulerParameters=sched_interval=2
NodeName=first,second CPUs=1 RealMemory=16000
PartitionName=all Nodes=ALL Default=YES
"""


class Cluster:
    def __init__(self, first_process, environment):
        self.first_process = first_process
        self.environment = environment

    def run(self, *command):
        """Runs a command on the login host, in the current folder, and returns its output."""
        enter = ["nsenter", f"--target={self.first_process}", "--net", "--mount", "--uts", "--pid"]
        line = [*enter, "env", f"--chdir={Path.cwd()}", *map(str, command)]
        done = subprocess.run(line, env=os.environ | self.environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()


@contextmanager
def running():
    with tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp") as folder:  # Ray's sockets need a short path
        Path(folder).chmod(0o755)
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")  # in HOME, so that Ray asks no metadata address
        environment = {
            "SLURM_CONF": f"{folder}/slurm.conf",
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        namespaces = ["unshare", "--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
        line = [*namespaces, sys.executable, __file__, folder]
        with subprocess.Popen(line, env=os.environ | environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as top:
            assert top.stdout.readline() == b"started\n"
            (first_process,) = psutil.Process(top.pid).children()
            yield Cluster(first_process.pid, environment)


def call(*command):
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def make_network(folder):
    call("mount", "-t", "tmpfs", "none", "/run")
    hosts = ["127.0.0.1 localhost", *(f"{address} {host}" for host, address in ADDRESSES.items())]
    (folder / "hosts").write_text("\n".join(hosts) + "\n")
    call("mount", "--bind", folder / "hosts", "/etc/hosts")
    call("hostname", "login")
    call("ip", "link", "set", "lo", "up")
    call("ip", "link", "add", "switch", "up", "type", "bridge")
    call("ip", "address", "add", f"{ADDRESSES['login']}/24", "dev", "switch")
    for node in NODES:
        call("ip", "netns", "add", node)
        call("ip", "link", "add", node, "up", "master", "switch", "type", "veth", "peer", "eth0", "netns", node)
        call("ip", "-netns", node, "address", "add", f"{ADDRESSES[node]}/24", "dev", "eth0")
        for interface in ("lo", "eth0"):
            call("ip", "-netns", node, "link", "set", interface, "up")


def start_daemons(folder):
    Path("/run/munge").mkdir()
    key = folder / "munge.key"
    key.touch(0o600)
    key.write_bytes(secrets.token_bytes(128))
    call("munged", "--force", f"--key-file={key}", f"--log-file={key}.log", f"--seed-file={key}.seed")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    call("slurmctld")
    for node in NODES:
        on_node = ["nsenter", f"--net=/run/netns/{node}", "unshare", "--uts"]
        call(*on_node, "sh", "-c", f"hostname {node} && exec slurmd")


if __name__ == "__main__":
    assert os.getpid() == 1, "this changes the host's name and mounts, so start it only through running()"
    make_network(Path(sys.argv[1]))
    start_daemons(Path(sys.argv[1]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # orphans come to this process, and must not stay as zombies
    print("started", flush=True)
    sys.stdin.read()
