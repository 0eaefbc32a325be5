"""Asking each node of a cluster whether it can start the jobs, before any is handed out."""

import os
from collections.abc import Iterable

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sb3_ndqn.cluster import worker
from sb3_ndqn.cluster.engine import Resources, slots_on
from sb3_ndqn.cluster.jobs import Job


def require_ready_nodes(jobs: Iterable[Job], resources: Resources) -> None:
    """Nodes that are too small for a job are not asked."""
    ray.cloudpickle.register_pickle_by_value(worker)
    kinds = list(dict.fromkeys((job.algo, job.env, job.arguments, job.config) for job in jobs))
    task = ray.remote(num_cpus=0, max_retries=0)(worker.find_obstacle)  # so a busy node answers too
    nodes = [node for node in ray.nodes() if node["Alive"] and slots_on(node["Resources"], resources)]
    answers = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(
            kinds, os.getcwd()
        )
        for node in nodes
    ]
    obstacles = []
    for node, answer in zip(nodes, answers, strict=True):
        try:
            obstacle = ray.get(answer)
        except ray.exceptions.RayTaskError as error:
            obstacle = repr(error.cause)
        except ray.exceptions.RayError:  # the node has gone, so it will get no job
            continue
        if obstacle is not None:
            obstacles.append(f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}) says: {obstacle}")
    if obstacles:
        raise ImportError(
            f"{len(obstacles)} of {len(nodes)} nodes cannot start the jobs. Install the same packages, and your own "
            f"modules, on every node. {' '.join(dict.fromkeys(obstacles))}"
        )
