"""Starting a private Ray or joining a cluster, and asking its nodes a question."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib.util import find_spec
from logging import ERROR
from typing import Any

from sb3_ndqn.distributed.ray_private import kept_private, on_installed_packages

ADVICE = "Install the same packages, and your own modules, on every node."
NODE_LABEL = "ray.io/node-id"
Node = dict[str, Any]  # as `ray.nodes` lists them


def require_ray(user: str = "This command") -> None:
    if find_spec("ray") is None:
        raise ImportError(f"{user} needs the ray extra. Run: pip install 'sb3-ndqn[ray]'")


@contextmanager
def ray_running(address: str | None, cpus: int | None = None) -> Iterator[None]:
    """Join the cluster at `address`, or without one start a private Ray, which has `cpus` or else every core."""
    own_handler = signal.getsignal(signal.SIGTERM)
    with kept_private() if address is None else nullcontext(), on_installed_packages():
        import ray

        if address is None:
            no_tpus = {"TPU": 0.0}  # or Ray would ask Google's metadata server for them
            ray.init("local", num_cpus=cpus, resources=no_tpus, include_dashboard=False, logging_level=ERROR)
        else:
            ray.init(address, logging_level=ERROR, log_to_driver=False)
    try:
        if callable(own_handler):  # the program's handler may write a snapshot, and Ray's would exit at once
            _handle_sigterm(own_handler)
        yield
    finally:
        ray.shutdown()
        if not callable(own_handler):
            _handle_sigterm(own_handler)


def live_nodes() -> list[Node]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def name_of(node: Node) -> str:
    """Name a node for a message. Its id tells apart the nodes of one machine."""
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, node {node['NodeID'][:8]})"


def last_line(text: object) -> str:
    """Return the line that ends a traceback or a log."""
    return str(text).strip().rpartition("\n")[2]


def require_fit(nodes: list[Node], work: str, check: Callable[..., None], *given: object, seconds: float = 600) -> None:
    """Call `check` on each node, and raise an ImportError that names those where it raises within `seconds`."""
    import ray

    # The task takes no CPU, so a busy node answers too. Its process ends with it, and frees what it imported.
    task = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(check)
    answers = [task.options(label_selector={NODE_LABEL: node["NodeID"]}).remote(*given) for node in nodes]
    ray.wait(answers, num_returns=len(answers), timeout=seconds)
    obstacles = []
    for node, answer in zip(nodes, answers, strict=True):
        with suppress(ray.exceptions.RayError):  # a node that has gone or hangs is dealt with if it is given work
            try:
                ray.get(answer, timeout=1)
            except ray.exceptions.RayTaskError as error:
                obstacles.append(f"{name_of(node)} says: {last_line(error)}")
    if obstacles:
        raise ImportError(f"{len(obstacles)} of {len(nodes)} nodes cannot {work}. {ADVICE} {' '.join(obstacles)}")


def _handle_sigterm(handler: Any) -> None:
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
