"""Starts a private Ray instance on this machine, or joins a cluster, and disconnects afterwards."""

import logging
import os
import secrets
import signal
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from czsl_bench.errors import UserError
from czsl_bench.launch import gpus, reaper, slow_start
from czsl_bench.launch.resources import Node
from czsl_bench.system import HUGE_PAGES
from czsl_bench.version import __version__

log = logging.getLogger(__name__)
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # they would write their own files named result.json
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # with this handler, an interrupted sweep returns as if it had succeeded
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
}
_FOR_WORKERS = ("PYTHONHASHSEED", "WANDB_MODE", "WANDB_PROJECT", "WANDB_ENTITY")  # sent to a cluster's nodes
_OBJECT_STORE_BYTES = 1_000_000_000  # it holds labels and settings, never features
_LONGEST_TEMP_PATH = 24  # Ray's socket paths add about 80 characters, and may have 107
_SECONDS_TO_ANSWER = 60


@contextmanager
def connected(address: str | None, local: Node) -> Iterator[None]:
    """Connects to the Ray cluster at `address`, or starts a local one if `address` is None.

    Ray reads some environment variables on import, so one process cannot use both a local and a remote cluster.
    """
    os.environ.update(_QUIET)
    # A method that iterates over a set of names is then built the same way in every process.
    os.environ.setdefault("PYTHONHASHSEED", "0")
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # puts every listener on loopback
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # otherwise Ray writes a token into the user's home
        os.environ.setdefault(*HUGE_PAGES)
        for name, value in slow_start.VARIABLES.items():
            os.environ.setdefault(name, value)
        os.environ.setdefault("RAY_worker_niceness", "0")  # Ray's default of 15 starves a trial on a busy machine
    import ray
    from ray._private import worker

    # This function prints each lost worker to standard output, where our results go, even if log_to_driver is False.
    worker.print_to_stdstream = lambda *_, **__: None
    on_termination = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        if address is None:
            parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH else "/tmp"
            scratch = tempfile.mkdtemp(prefix="czsl", dir=parent)
            stack.enter_context(reaper.watching(scratch))
            stack.callback(ray.shutdown)
            _start(local, scratch)
        else:
            stack.callback(ray.shutdown)
            _join(address)
        signal.signal(signal.SIGTERM, on_termination)  # Ray has installed its own handler
        import ray.tune

        for name in ("ray", "ray.tune", "ray.train", "ray.air"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        yield


def _start(local: Node, scratch: str) -> None:
    from ray._private import node, ray_constants

    # The API server contacts cloud metadata addresses to identify the machine, even if the dashboard and usage
    # statistics are off. We do not need that server.
    if ray_constants.ENABLE_RAY_CLUSTER or not hasattr(node.Node, "start_api_server"):
        raise RuntimeError("This Ray cannot be kept off the network: it was imported too early, or is another release.")
    node.Node.start_api_server = lambda *_, **__: None
    try:
        try:
            _init(local, scratch, choose_port=False)
        except slow_start.ProcessEnded:
            # Only the second try chooses a port, as another program could take it before Ray has opened it.
            log.info("Ray was slow to start, so it is started again with more time.")
            _init(local, scratch, choose_port=True)
    except Exception as error:  # Ray raises a plain Exception, among others
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        raise UserError(
            f"Ray did not start on this machine: {cause}. The machine may be overloaded, or short of memory or "
            "processes. Run the command again, or give --no-ray to `czsl-bench run`, which then trains the seeds one "
            "after another."
        ) from None


def _init(local: Node, scratch: str, choose_port: bool) -> None:
    import ray
    from ray._private import node

    raylet: Any = ray._raylet  # its type stubs lack what is used here
    start_processes = node.Node.start_ray_processes

    def start(new_node: Any) -> None:
        # Otherwise the raylet waits for the dashboard agent, and exits after 15 seconds. For Ray, the port -1 means
        # that a service is not offered.
        for name in (
            raylet.METRICS_AGENT_PORT_NAME,
            raylet.METRICS_EXPORT_PORT_NAME,
            raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
        ):
            raylet.persist_port(new_node.get_session_dir_path(), new_node.node_id, name, -1)
        slow_start.start_and_wait(new_node, start_processes, choose_port)

    node.Node.start_ray_processes = start
    try:
        ray.init(
            address="local",
            num_cpus=int(local.cores),
            num_gpus=int(local.gpus),
            _memory=int(local.memory),
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.CRITICAL,
            _temp_dir=scratch,
        )
    finally:
        node.Node.start_ray_processes = start_processes


def _join(address: str) -> None:
    import ray

    try:
        if address != "auto":
            parts = urlsplit(f"//{address}")
            if "://" in address or not parts.port:
                raise ValueError("give HOST:PORT or auto")
            socket.create_connection((parts.hostname, parts.port), timeout=5).close()  # Ray would try for minutes
        variables = {name: os.environ[name] for name in _FOR_WORKERS if name in os.environ}
        ray.init(address, runtime_env={"env_vars": variables}, log_to_driver=False, logging_level=logging.CRITICAL)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise UserError(
            f"Cannot join a Ray cluster at {address}: {str(error).strip().splitlines()[0]}. Run this on one of its "
            "nodes, with the address that `ray start --head` printed and the cluster's token."
        ) from None


def _alive() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def _node(described: dict[str, Any]) -> Node:
    return Node(*(described["Resources"].get(kind, 0) for kind in ("CPU", "GPU", "memory")))


def _run_on_node(node: dict[str, Any], function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs `function` on a node, in a worker that then exits. A worker that has used CUDA could not fork a trial."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    return ray.remote(num_cpus=0, max_calls=1)(function).options(scheduling_strategy=there).remote(*arguments)


def nodes() -> list[Node]:
    """Returns the resources of the cluster's live nodes."""
    return [_node(node) for node in _alive()]


def surveyed_nodes() -> list[Node]:
    """Returns the live nodes with details of their GPUs.

    Ray counts a node's GPUs, but it knows neither their memory nor whether torch can use them.
    """
    import ray

    found = []
    # Ask all nodes before waiting for the first answer.
    requests = [(each, _run_on_node(each, _survey) if _node(each).gpus else None) for each in _alive()]
    for described, answer in requests:
        node = _node(described)
        survey = gpus.Survey()
        if answer:
            with suppress(ray.exceptions.RayError):  # without an answer, trials on this node take whole GPUs
                survey = ray.get(answer, timeout=_SECONDS_TO_ANSWER)
        if survey.fault:
            log.warning(f"The GPUs of {described['NodeManagerAddress']} cannot be used. {survey.fault} {survey.fix}")
        found.append(replace(node.with_gpus(survey.gpus), gpus=0 if survey.fault else node.gpus))
    return found


def _survey() -> gpus.Survey:
    return gpus.survey()


def check_shared(folders: Mapping[str, Path], images: Sequence[Path]) -> None:
    """Raises UserError unless every node that can train has our version, shares the folders and can read the images."""
    import ray

    def inspect_node(markers: dict[str, str], files: list[str], version: str) -> str | None:
        from importlib import metadata

        if [found.version for found in metadata.distributions(name="czsl-bench")][:1] != [version]:
            return f"does not have czsl-bench {version}. Install it there"
        for setting, marker in markers.items():
            if not os.access(marker, os.R_OK | os.W_OK):
                return (
                    f"does not share {os.path.dirname(marker)}. "
                    f"Put {setting} on shared storage, at one path on every node"
                )
        absent = [file for file in files if not os.access(file, os.R_OK)]
        return f"cannot read {absent[0]}. Put the dataset on shared storage" if absent else None

    markers = {setting: folder.absolute() / f".shared-{uuid.uuid4().hex}" for setting, folder in folders.items()}
    try:
        for marker in markers.values():
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        arguments = ({key: str(path) for key, path in markers.items()}, [str(path) for path in images], __version__)
        answers = {_run_on_node(node, inspect_node, *arguments): node for node in _alive() if _node(node).cores}
        for answer, node in answers.items():
            try:
                fault = ray.get(answer, timeout=_SECONDS_TO_ANSWER)
            except ray.exceptions.RayError as error:
                fault = f"does not answer ({type(error).__name__}). Restart or remove it"
            if fault:
                raise UserError(f"The node {node['NodeManagerAddress']} {fault}.")
    finally:
        for marker in markers.values():
            marker.unlink(missing_ok=True)
