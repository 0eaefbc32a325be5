"""The Ray that jobs run on, and how many of them fit."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sb3_ndqn.distributed.jobs.jobs import Job
from sb3_ndqn.distributed.ray_nodes import Node, live_nodes, ray_running, require_fit


class Cluster(NamedTuple):
    """Where jobs run, and what each one gets."""

    address: str | None = None  # or else a private Ray
    shared_storage: bool = False
    workers: int | None = None  # or else all that fit
    cpus: int = 1
    gpus: float = 0.0
    threads: int | None = None  # or else one for each CPU

    @contextmanager
    def connected(self, jobs: list[Job]) -> Iterator[int]:
        """Start or join Ray, and yield how many jobs fit at a time. Each node must be able to start `jobs`."""
        from sb3_ndqn.distributed.jobs.launcher import import_all  # the Zoo is slow to import

        with ray_running(self.address, self.workers and self.workers * self.cpus):
            nodes = [node for node in live_nodes() if self._slots_on(node)]
            if not nodes:
                problem = f"No node has {self.cpus} CPUs and {self.gpus:g} GPUs for a job."
                if self.address is None:
                    raise ValueError(f"{problem} Lower --cpus or --gpus.")
                warnings.warn(f"{problem} Jobs will wait until one joins.", stacklevel=1)
            if self.address is not None:
                one_of_each_kind = list({job._replace(seed=0) for job in jobs})
                require_fit(nodes, "start the jobs", import_all, one_of_each_kind, os.getcwd())
            yield self.workers or max(sum(map(self._slots_on, nodes)), 1)

    def trials_at_once(self, slots: int, seeds: int) -> int:
        if self.address is not None and self.workers is not None:  # a cluster would run spare jobs, past `workers`
            return math.ceil(slots / seeds)
        return 1 + math.ceil((slots - 1) / seeds)  # enough to fill the slots while a trial waits for its last seed

    def _slots_on(self, node: Node) -> int:
        by_cpu = int(node["Resources"].get("CPU", 0) // self.cpus)
        return min(by_cpu, int(node["Resources"].get("GPU", 0) / self.gpus + 1e-9)) if self.gpus else by_cpu
