"""Asking each node of a cluster whether it can start the jobs, before any is handed out."""

import os
from collections.abc import Iterable

import ray

from sb3_ndqn.distributed.jobs import worker
from sb3_ndqn.distributed.jobs.engine import Resources, slots_on
from sb3_ndqn.distributed.jobs.jobs import Job
from sb3_ndqn.distributed.ray_nodes import live_nodes, obstacles_on


def require_ready_nodes(jobs: Iterable[Job], resources: Resources) -> None:
    """Nodes that are too small for a job are not asked."""
    ray.cloudpickle.register_pickle_by_value(worker)
    kinds = list(dict.fromkeys((job.algo, job.env, job.arguments, job.config) for job in jobs))
    nodes = [node for node in live_nodes() if slots_on(node["Resources"], resources)]
    if obstacles := obstacles_on(nodes, worker.find_obstacle, kinds, os.getcwd()):
        raise ImportError(
            f"{len(obstacles)} of {len(nodes)} nodes cannot start the jobs. Install the same packages, and your own "
            f"modules, on every node. {' '.join(obstacles)}"
        )
