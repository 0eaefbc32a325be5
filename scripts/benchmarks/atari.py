"""A preset's scores on Atari games, after a time or after its own steps."""

from concurrent.futures import ThreadPoolExecutor

import click
import torch as th
from scipy.stats import trim_mean

from benchmarks.ledger import kept
from benchmarks.options import games_option, jobs_option, seeds_option, zoo_argument
from benchmarks.tables import Row, print_table
from benchmarks.zoo_runs import compile_kernels, evaluate, train, with_param

GAMES = ["Assault", "Asterix", "Jamesbond", "KungFuMaster", "MsPacman", "RoadRunner"]  # none was used for tuning
DEFAULT_WORDS = ("-conf", "fast", "--eval-freq", "-1")


def train_and_score(env_id: str, seed: int, minutes: float, games: int, zoo_words: tuple[str, ...]) -> Row:
    if minutes:
        deadline = {"benchmarks.deadline.Deadline": {"seconds": 60 * minutes}}
        zoo_words = with_param(zoo_words, f"callback:[{deadline}]")
    run = train(env_id, seed, *DEFAULT_WORDS, *zoo_words)
    result = evaluate(run.folder, games)
    figures = {"steps": run.steps(), "seconds": round(run.seconds), "score": round(result["mean"], 1)}
    return figures | {"human scale": result["human_normalized"], "scores": result["scores"]}


@click.command()
@click.option("--game", "names", multiple=True, default=GAMES)
@click.option("--sticky/--no-sticky", default=True, help="Whether training and scoring have sticky actions.")
@click.option("--minutes", type=click.FloatRange(0), default=10, help="The limit on training, or 0 for none.")
@seeds_option(501, 502)
@games_option(30)
@jobs_option(1)
@zoo_argument
def atari(
    names: list[str], sticky: bool, minutes: float, seeds: list[int], games: int, jobs: int, zoo_words: tuple[str, ...]
) -> None:
    """A preset's scores on Atari, and their interquartile mean.

    It trains `-conf fast`, unless the Zoo's arguments say otherwise.
    """
    zoo_words = ("--num-threads", str(max(th.get_num_threads() // jobs, 1)), *zoo_words)
    env_ids = [f"ALE/{name}-v5" if sticky else f"{name}NoFrameskip-v4" for name in names]
    compile_kernels(env_ids[0], *DEFAULT_WORDS, *zoo_words)
    cases = [{"env_id": env_id, "seed": seed} for seed in seeds for env_id in env_ids]
    protocol = {"minutes": minutes, "games": games, "zoo_words": zoo_words}
    with ThreadPoolExecutor(jobs) as pool:
        runs = list(pool.map(lambda case: kept(train_and_score, **case, **protocol), cases))
    on_human_scale = [run["human scale"] for run in runs if run["human scale"] is not None]
    runs.append({"env_id": "IQM", "human scale": trim_mean(on_human_scale, 0.25)})
    print_table(runs, "env_id", "seed", "cpu", "steps", "seconds", "score", "human scale")
