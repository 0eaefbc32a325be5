"""The jobs of a sweep: envs x seeds x settings, and the baselines."""

import math
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from sb3_ndqn.aliases import Settings
from sb3_ndqn.distributed.jobs.jobs import Job
from sb3_ndqn.distributed.jobs.zoo_arguments import ZooArguments

_MAX_JOBS = 2000
_MAX_NAME = 120


def sweep_jobs(
    root: Path,
    algos: Sequence[str],
    envs: Sequence[str],
    seeds: range,
    varied: dict[str, list[object]],
    zoo: ZooArguments,
    episodes: int,
) -> list[Job]:
    """List and check the jobs. Settings go to the first algorithm, and the others keep the Zoo's own entries."""
    first, *baselines = dict.fromkeys(algos)
    envs = list(dict.fromkeys(envs))
    count = len(envs) * len(seeds) * (math.prod(map(len, varied.values())) + len(baselines))
    if count > _MAX_JOBS:
        raise ValueError(f"A sweep holds up to {_MAX_JOBS:,} jobs, and this has {count:,}. Split it.")
    combinations = [dict(zip(varied, values, strict=True)) for values in product(*varied.values())]
    methods = [(root / _folder_name(settings), first, zoo.with_settings(settings)) for settings in combinations]
    if len({folder for folder, *_ in methods}) < len(methods):
        raise ValueError("Two of the values to vary are the same, or would get one folder's name. Drop one.")
    methods += [(root, algo, zoo.without_settings()) for algo in baselines]
    for (_, algo, own), env in product(methods, envs):
        own.entry(algo, env)
    jobs = [
        Job(folder, algo, env, seed, own.words(), own.config_file(), episodes)
        for seed, env, (folder, algo, own) in product(seeds, envs, methods)
    ]
    for job in jobs:
        job.check_folder()
    return jobs


def _folder_name(settings: Settings) -> str:
    parts = (f"{key}={value}" for key, value in settings.items())
    return ",".join(re.sub(r"[^\w.=+-]+", "_", part).strip("_") for part in parts)[:_MAX_NAME]
