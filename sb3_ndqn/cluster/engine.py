"""Starting a private Ray, or joining a cluster."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from logging import ERROR
from typing import NamedTuple

from sb3_ndqn.cluster.ray_private import kept_private


class Resources(NamedTuple):
    """What one job gets."""

    cpus: int = 1
    gpus: float = 0.0
    threads: int = 1


def require_ray() -> None:
    if find_spec("ray") is None:
        raise ImportError("This command needs the ray extra. Run: pip install 'sb3-ndqn[ray]'")


@contextmanager
def connected(address: str | None, workers: int | None, resources: Resources) -> Iterator[int]:
    """Yields how many jobs fit at a time. `workers` sizes a local Ray, which otherwise takes every core."""
    if address is None:
        with kept_private():
            import ray

            cpus, no_tpus = (
                workers and workers * resources.cpus,
                {"TPU": 0.0},
            )  # it would ask Google's metadata of those
            ray.init("local", num_cpus=cpus, resources=no_tpus, include_dashboard=False, logging_level=ERROR)
    else:
        import ray

        ray.init(address, logging_level=ERROR, log_to_driver=False)
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        slots = sum(slots_on(node, resources) for node in nodes)
        if not slots:
            problem = f"No node has {resources.cpus} CPUs and {resources.gpus:g} GPUs for a job."
            if address is None:
                raise ValueError(f"{problem} Lower --cpus or --gpus.")
            warnings.warn(f"{problem} Jobs will wait until one joins.", stacklevel=1)
        yield workers or max(slots, 1)
    finally:
        ray.shutdown()


def slots_on(node: dict[str, float], resources: Resources) -> int:
    by_cpu = int(node.get("CPU", 0) // resources.cpus)
    return min(by_cpu, int(node.get("GPU", 0) / resources.gpus + 1e-9)) if resources.gpus else by_cpu
