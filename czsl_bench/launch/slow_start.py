"""Waits for a local Ray that starts slowly, as it does on a loaded node or with Python on a network disk.

Ray gives up after 30 seconds, and has no setting for that. Its raylet also ends if the helper for runtime environments
has not announced its port after 15 seconds, unless that port was chosen beforehand.
"""

import logging
import socket
import time
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)
SECONDS_TO_START = 300
_SECONDS_OF_A_USUAL_START = 20
VARIABLES = {
    # Ray would start an idle worker for each core.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_gcs_server_port_wait_time_s": str(SECONDS_TO_START),
    "RAY_worker_register_timeout_seconds": str(SECONDS_TO_START),
    "RAY_agent_register_timeout_ms": str(1000 * SECONDS_TO_START),
}


class ProcessEnded(RuntimeError):
    """One of Ray's processes ended while the node was starting."""


def start_and_wait(node: Any, start_processes: Callable[[Any], None], choose_port: bool) -> None:
    """Replaces Ray's `Node.start_ray_processes`, and returns only when the node has registered."""
    if choose_port:
        with socket.create_server(("127.0.0.1", 0)) as server:
            node._ray_params.runtime_env_agent_port = server.getsockname()[1]
    start_processes(node)
    try:
        _wait_for(node)
    except RuntimeError:
        node.kill_all_processes(check_alive=False, allow_graceful=False)
        raise


def _wait_for(node: Any) -> None:
    started = time.monotonic()
    announced = False
    while not node.get_gcs_client().get_all_node_info():
        waited = time.monotonic() - started
        if ended := node.dead_processes():
            name, _ = ended[0]
            raise ProcessEnded(f"its process '{name}' ended")
        if waited > SECONDS_TO_START:
            raise RuntimeError(f"it was not ready after {SECONDS_TO_START} seconds")
        if waited > _SECONDS_OF_A_USUAL_START and not announced:
            log.info(f"Waiting for Ray to start, for up to {SECONDS_TO_START} seconds.")
            announced = True
        time.sleep(0.05)
