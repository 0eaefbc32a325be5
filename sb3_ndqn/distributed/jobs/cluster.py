"""The Ray that jobs run on, and how many of them fit."""

import math
import os
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from sb3_ndqn.distributed.jobs import worker
from sb3_ndqn.distributed.jobs.jobs import Job
from sb3_ndqn.distributed.jobs.progress import showing
from sb3_ndqn.distributed.jobs.runner import Runner
from sb3_ndqn.distributed.ray_nodes import Node, live_nodes, ray_running, require_fit


class Cluster(NamedTuple):
    """Where jobs run, and what each one gets."""

    address: str | None = None  # or else a private Ray
    shared_storage: bool = False
    workers: int | None = None  # or else all that fit
    cpus: int = 1
    gpus: float = 0.0
    threads: int | None = None  # or else one for each CPU

    def slots_on(self, node: Node) -> int:
        by_cpu = int(node["Resources"].get("CPU", 0) // self.cpus)
        return min(by_cpu, int(node["Resources"].get("GPU", 0) / self.gpus + 1e-9)) if self.gpus else by_cpu

    def trials_at_once(self, slots: int, seeds: int) -> int:
        if self.address is not None and self.workers is not None:  # a cluster would run spare jobs, past `workers`
            return math.ceil(slots / seeds)
        return 1 + math.ceil((slots - 1) / seeds)  # enough to fill the slots while a trial waits for its last seed


@contextmanager
def connected(cluster: Cluster, root: Path, jobs: list[Job]) -> Iterator[tuple[Runner, int]]:
    """Yield a runner whose jobs are shown, and how many fit at a time. Each node must be able to start `jobs`."""
    is_private = cluster.address is None
    with ray_running(cluster.address, cluster.workers and cluster.workers * cluster.cpus):
        threads = cluster.threads or cluster.cpus
        runner = Runner(cluster.cpus, cluster.gpus, threads, in_place=is_private or cluster.shared_storage)
        nodes = [node for node in live_nodes() if cluster.slots_on(node)]
        if not nodes:
            problem = f"No node has {cluster.cpus} CPUs and {cluster.gpus:g} GPUs for a job."
            if is_private:
                raise ValueError(f"{problem} Lower --cpus or --gpus.")
            warnings.warn(f"{problem} Jobs will wait until one joins.", stacklevel=1)
        if not is_private:
            one_of_each_kind = [*{(job.algo, job.env, job.arguments, job.config): job for job in jobs}.values()]
            require_fit(nodes, "start the jobs", worker.find_obstacle, pickle.dumps(one_of_each_kind), os.getcwd())
        with showing(runner.statuses, root):
            yield runner, cluster.workers or max(sum(map(cluster.slots_on, nodes)), 1)
