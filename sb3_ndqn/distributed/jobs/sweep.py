"""The jobs of a sweep: envs x seeds x settings, and the baselines."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

from sb3_ndqn.aliases import Settings
from sb3_ndqn.distributed.jobs.jobs import Job
from sb3_ndqn.distributed.jobs.variants import Variants
from sb3_ndqn.distributed.jobs.zoo_arguments import ZooArguments

_MAX_JOBS = 2000


def sweep_jobs(
    root: Path,
    algos: Sequence[str],
    envs: Sequence[str],
    seeds: range,
    variants: Variants,
    zoo: ZooArguments,
    episodes: int,
) -> list[Job]:
    """List and check the jobs. Settings go to the first algorithm, and the others keep the Zoo's own entries."""
    first, *baselines = dict.fromkeys(algos)
    envs = list(dict.fromkeys(envs))
    count = len(envs) * len(seeds) * (variants.size + len(baselines))
    if count > _MAX_JOBS:
        raise ValueError(f"A sweep holds up to {_MAX_JOBS:,} jobs, and this has {count:,}. Split it.")
    by_folder = variants.by_folder()
    methods = [(root / name, first, _checked(name, zoo, settings, first, envs)) for name, settings in by_folder.items()]
    for algo, env in product(baselines, envs):
        zoo.without_settings().entry(algo, env)
    methods += [(root, algo, zoo.without_settings()) for algo in baselines]
    jobs = [
        Job(folder, algo, env, seed, own.words(), own.config_file(), episodes)
        for seed, env, (folder, algo, own) in product(seeds, envs, methods)
    ]
    for job in jobs:
        job.check_folder()
    return jobs


def _checked(name: str, zoo: ZooArguments, settings: Settings, algo: str, envs: list[str]) -> ZooArguments:
    """Return the Zoo's arguments with one variant's settings, or raise an error that names the variant."""
    try:
        if "n_timesteps" in settings and zoo.steps > 0:
            raise ValueError("-n would replace its n_timesteps. Leave one out.")
        own = zoo.with_settings(settings)
        for env in envs:
            own.entry(algo, env)
    except ValueError as error:
        raise ValueError(f"For {name}: {error}" if name else str(error)) from error
    return own


def score_table(root: Path, jobs: list[Job]) -> str:
    """Lay out the final scores of the finished jobs, as the mean of the seeds for each method and env."""
    import pandas as pd  # slow to import

    rows = [
        {"method": (job.root / job.algo).relative_to(root).as_posix(), "env": job.env, "score": result["mean"]}
        for job in jobs
        if (result := job.result()) is not None
    ]
    if not rows:
        return "No job has a score."
    table = pd.DataFrame(rows).pivot_table("score", "method", "env", sort=False)
    return table.rename_axis(index=None, columns=None).to_string(float_format="{:,.6g}".format, na_rep="")
