"""The Ray that jobs run on, and how many of them fit."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sb3_ndqn.distributed.ray_nodes import live_nodes, ray_running


class Resources(NamedTuple):
    """What one job gets."""

    cpus: int = 1
    gpus: float = 0.0
    threads: int = 1


@contextmanager
def connected(address: str | None, workers: int | None, resources: Resources) -> Iterator[int]:
    """Yields how many jobs fit at a time. `workers` sizes a local Ray, which otherwise takes every core."""
    with ray_running(address, workers and workers * resources.cpus):
        slots = sum(slots_on(node["Resources"], resources) for node in live_nodes())
        if not slots:
            problem = f"No node has {resources.cpus} CPUs and {resources.gpus:g} GPUs for a job."
            if address is None:
                raise ValueError(f"{problem} Lower --cpus or --gpus.")
            warnings.warn(f"{problem} Jobs will wait until one joins.", stacklevel=1)
        yield workers or max(slots, 1)


def slots_on(node: dict[str, float], resources: Resources) -> int:
    by_cpu = int(node.get("CPU", 0) // resources.cpus)
    return min(by_cpu, int(node.get("GPU", 0) / resources.gpus + 1e-9)) if resources.gpus else by_cpu
