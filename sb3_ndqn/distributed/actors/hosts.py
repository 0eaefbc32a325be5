"""The processes that actors live in, on Ray."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from sb3_ndqn.distributed.actors import shell
from sb3_ndqn.distributed.ray_nodes import ADVICE, NODE_LABEL, live_nodes, name_of, ray_running, require_fit
from sb3_ndqn.envs.source import EnvFailedError


class Host:
    """A `Shell` in a process of its own. It is asked one thing at a time."""

    def __init__(self, ray: Any, handle: Any) -> None:
        self._ray = ray
        self._handle = handle

    def ask(self, method: str, *arguments: object) -> None:
        self.promise = self._handle.call.remote(method, *arguments)

    def answer(self) -> tuple[str, Any]:
        """Return the Shell's answer, or "died" and the name of Ray's error."""
        try:
            return self._ray.get(self.promise)
        except self._ray.exceptions.RayError as error:
            return "died", type(error).__name__

    def kill(self) -> None:
        self._ray.kill(self._handle)


class Hosts:
    def __init__(self, blueprint: bytes, is_private: bool) -> None:
        import ray

        ray.cloudpickle.register_pickle_by_value(shell)
        self._ray: Any = ray
        self._is_private = is_private
        self._unfit: list[str] = []
        # An env that waits needs no core, so one machine takes as many actors as are asked for.
        self._shell = self._ray.remote(num_cpus=0 if is_private else 1, enable_task_events=False)(shell.Shell)
        paths = [os.path.abspath(path) for path in sys.path] if is_private else [os.getcwd()]
        self.kit = self.share(shell.Kit(shell.edition(), paths, blueprint))

    def launch(self) -> Host:
        selector = {NODE_LABEL: f"!in({','.join(self._unfit)})"} if self._unfit else None
        return Host(
            self._ray, self._shell.options(label_selector=selector, max_restarts=0, max_task_retries=0).remote()
        )

    def share(self, value: object) -> object:
        """Put a value where each node fetches it once. A host that is asked with the result gets the value."""
        return self._ray.put(value)

    def answering(self, hosts: list[Host], seconds: float) -> list[Host]:
        """Return the hosts whose answer is here, after waiting up to `seconds` for the first."""
        promises = {host.promise: host for host in hosts}
        if seconds:
            self._ray.wait([*promises], timeout=seconds)
        return [promises[each] for each in self._ray.wait([*promises], num_returns=len(promises), timeout=0)[0]]

    def name_of(self, node_id: str) -> str:
        return next((name_of(node) for node in self._ray.nodes() if node["NodeID"] == node_id), node_id)

    def refuse(self, node_id: str, obstacle: str) -> None:
        """Keep actors off a node that joined after the others were checked."""
        if self._is_private:
            raise EnvFailedError(f"An actor's process cannot build the env. {obstacle}")
        if node_id not in self._unfit:
            self._unfit.append(node_id)
            warnings.warn(f"{self.name_of(node_id)} gets no actors. {ADVICE} It says: {obstacle}", stacklevel=1)

    def dismiss(self, hosts: list[Host], seconds: float) -> None:
        """End the hosts, which get that long to close their envs."""
        for host in hosts:
            host.ask("close")
        self._ray.wait([host.promise for host in hosts], num_returns=len(hosts), timeout=seconds)
        for host in hosts:
            host.kill()


@contextmanager
def on_ray(blueprint: bytes, actors: int, seconds_to_start: float) -> Iterator[Hosts]:
    """Use the Ray that the program has started itself, or else the one at RAY_ADDRESS, or else a private one."""
    with ExitStack() as stack:
        is_running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        address = None if os.getenv("RAY_ADDRESS", "") in ("", "local") else os.environ["RAY_ADDRESS"]
        if not is_running:
            stack.enter_context(ray_running(address, min(actors, os.cpu_count() or 1)))  # it starts so many at once
        hosts = Hosts(blueprint, is_private := not is_running and address is None)
        if not is_private:
            nodes = [node for node in live_nodes() if node["Resources"].get("CPU", 0) >= 1]
            require_fit(nodes, "run actors", shell.try_out, hosts.kit, seconds=seconds_to_start)
        yield hosts
