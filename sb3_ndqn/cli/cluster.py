"""`ndqn sweep` and `ndqn tune`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import filelock

from sb3_ndqn.cli.shared import Checked, stacked
from sb3_ndqn.config.values import Finite, Fraction
from sb3_ndqn.config.yaml_text import parse_yaml
from sb3_ndqn.distributed.jobs.cluster import Cluster
from sb3_ndqn.distributed.jobs.jobs import Job
from sb3_ndqn.distributed.jobs.runner import Runner
from sb3_ndqn.distributed.jobs.sweep import score_table, sweep_jobs
from sb3_ndqn.distributed.jobs.variants import Variants, read_named
from sb3_ndqn.distributed.jobs.zoo_arguments import ZooArguments
from sb3_ndqn.distributed.ray_nodes import require_ray
from sb3_ndqn.persistence.atomic import atomic_write

_LISTS = ("--env", "--algo")
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


class _TakesLists(click.Command):
    """Reads `--env A B` as `--env A --env B`."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        words: list[str] = []
        flag = ""
        for previous, word in zip([None, *args], args[:end], strict=False):
            flag = word if word.startswith("-") else flag
            words += [flag, word] if flag in _LISTS and flag not in (word, previous) else [word]
        return super().parse_args(context, [*words, *args[end:]])


_cluster_options = stacked(
    click.option("-f", "--folder", required=True, type=_FOLDER, help="Where the runs go."),
    click.option("--first-seed", type=click.IntRange(1, 10**5), default=1, help="Seeds count up from here."),
    click.option("--episodes", type=click.IntRange(1), default=20, help="Games on which each final model is scored."),
    click.option("--address", help="Join the Ray cluster there, in place of starting a private one."),
    click.option("--shared-storage", is_flag=True, help="Every node has the folder at this path, so copy nothing."),
    click.option("--workers", type=click.IntRange(1, 1024), help="Jobs at a time.  [default: all that fit]"),
    click.option("--cpus", type=click.IntRange(1), default=1, help="CPUs per job."),
    click.option("--gpus", type=Checked(Fraction), default=0, help="The share of a GPU per job."),
    click.option("--threads", type=click.IntRange(1), help="Torch threads per job.  [default: --cpus]"),
    click.argument("zoo_arguments", metavar="[-- ZOO ARGS]", nargs=-1, type=click.UNPROCESSED),
)


@contextmanager
def _driving(folder: Path) -> Iterator[None]:
    """Keep other commands out of the folder, and end at Ctrl-C with a word on how to go on."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / ".driver.lock", timeout=0):
            yield
    except filelock.Timeout as error:
        raise OSError(f"Another sweep or search is using {folder}. Wait for it, or choose another folder.") from error
    except KeyboardInterrupt:
        click.echo("Stopped. Run the same command again to go on.", err=True)
        raise click.exceptions.Exit(130) from None


def _take_cluster_and_zoo(options: dict[str, Any]) -> tuple[Cluster, ZooArguments]:
    """Take out of a command's options those that say where its jobs run, and what goes to the Zoo."""
    require_ray()
    cluster = Cluster(*map(options.pop, Cluster._fields))
    zoo = ZooArguments.parse(options.pop("zoo_arguments"))
    if zoo.device.startswith("cuda") and not cluster.gpus:
        raise click.UsageError("A job sees no GPU without a share of one. Add --gpus, as in --gpus 0.25.")
    return cluster, zoo


def _run_all(runner: Runner, jobs: list[Job]) -> None:
    if failed := sum(ending.state != "done" for ending in runner.run(jobs)):
        raise click.ClickException(f"{failed} of {len(jobs)} jobs failed. Each folder has an output.log.")


def _varied(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, list[object]]:
    form = "Write each as KEY=A,B,C, with the values in YAML."
    if not all("=" in text for text in given):
        raise click.BadParameter(form)
    try:
        pairs = (text.split("=", 1) for text in given)
        varied = {key: parse_yaml(f"[{values}]", key) for key, values in pairs}
    except ValueError as error:
        raise click.BadParameter(f"{form} {error}") from error
    if len(varied) < len(given) or not all(varied.values()):
        raise click.BadParameter("Give each key once, with at least one value.")
    return varied


@click.command(cls=_TakesLists)
@click.option("--env", "envs", required=True, multiple=True, metavar="ID...", help="The envs.")
@click.option("--seeds", type=click.IntRange(1), default=3, help="How many seeds.")
@click.option(
    "--algo", "algos", multiple=True, default=["ndqn"], metavar="NAME...", help="Any after the first are baselines."
)
@click.option(
    "--vary", "varied", multiple=True, callback=_varied, metavar="KEY=A,B", help="Try each value, in every combination."
)
@click.option("--variants", "named", type=_FILE, help="Try each of the named sets of settings in this YAML file.")
@_cluster_options
def sweep(
    folder: Path, first_seed: int, seeds: int, named: Path | None, varied: dict[str, list[object]], **options: Any
) -> None:
    """Train envs x seeds x settings on Ray.

    --vary, --variants, -conf and -params go to the first algorithm alone.

    The same command again skips finished jobs and resumes the others. A resume runs the program that the job
    recorded, so the folder must be your own.
    """
    cluster, zoo = _take_cluster_and_zoo(options)
    if cluster.address is not None and cluster.workers is not None:
        raise click.UsageError("On a cluster, a sweep runs as many jobs as fit. Leave --workers out.")
    variants = Variants(read_named(named) if named else {}, varied)
    jobs = sweep_jobs(folder, seeds=range(first_seed, first_seed + seeds), variants=variants, zoo=zoo, **options)
    if all(job.result() is not None for job in jobs):
        return click.echo(f"All {len(jobs)} jobs are done already.\n{score_table(folder, jobs)}")
    with _driving(folder), cluster.connected(jobs):
        try:
            _run_all(Runner(cluster), jobs)
        finally:  # a job that failed must not hide the scores of the others
            click.echo(score_table(folder, jobs))


@click.command()
@click.option("--env", required=True, metavar="ID", help="The env.")
@click.option("--n-trials", required=True, type=click.IntRange(1, 5000), help="Trials in all, earlier ones included.")
@click.option("--space", type=_FILE, help="A search space in YAML.")
@click.option("--seeds", type=click.IntRange(1, 100), default=1, help="Seeds that each trial averages.")
@click.option("--target", type=Checked(Finite), help="Minimise the time to this score, not the final score.")
@click.option("--evaluations", type=click.IntRange(1), default=5, help="Per trial, for pruning and for --target.")
@click.option("--prune/--no-prune", default=True, help="Stop trials that fall below the median.")
@click.option(
    "--confirm-seeds", type=click.IntRange(0, 100), default=3, help="Fresh seeds for the winner and the base."
)
@_cluster_options
def tune(folder: Path, n_trials: int, space: Path | None, prune: bool, confirm_seeds: int, **options: Any) -> None:
    """Search for NDQN's settings with Optuna, on Ray.

    The folder gets study.db and best.yml. Settings given with -params are pinned.

    The same command again goes on. That runs the programs that the study and its jobs recorded, so the folder must be
    your own.
    """
    from sb3_ndqn.distributed.jobs.space import Space  # Optuna is slow to import
    from sb3_ndqn.distributed.jobs.tune import Search, Setup

    cluster, zoo = _take_cluster_and_zoo(options)
    setup = Setup(zoo=zoo, space=None if space is None else Space(space), **options)
    with _driving(folder):
        search = Search(folder, setup, prune)
        with cluster.connected(search.fresh_jobs("base", search.base, 1)) as slots:
            runner = Runner(cluster)
            search.run(runner, n_trials, cluster.trials_at_once(slots, setup.seeds))
            for trial in search.study.trials:
                if "error" in trial.user_attrs:
                    click.echo(f"Trial {trial.number} failed: {trial.user_attrs['error']}")
            winner = search.winner()
            with atomic_write(best_file := folder / "best.yml") as file:
                file.write(winner.user_attrs["entry"].encode())
            click.echo(f"Trial {winner.number} won with {winner.value:.2f}. Train it with -conf {best_file}")
            if not confirm_seeds:
                return
            best = parse_yaml(winner.user_attrs["entry"], best_file)[setup.env]
            winners = search.fresh_jobs(f"trial-{winner.number}", best, confirm_seeds)
            bases = search.fresh_jobs("base", search.base, confirm_seeds)
            _run_all(runner, winners + bases)
    own, base = (fmean(map(search.value, jobs)) for jobs in (winners, bases))
    click.echo(f"On {confirm_seeds} fresh seeds, it averages {own:.2f}, and the base {base:.2f}.")
    if own <= base if setup.target is None else own >= base:
        click.echo("The winner did not beat the base, so its trial may have been lucky. Search with more --seeds.")
