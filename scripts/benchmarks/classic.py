"""The scores of the shipped entries for classic control."""

import statistics
from concurrent.futures import ThreadPoolExecutor

import click

from benchmarks.ledger import kept
from benchmarks.options import envs_option, games_option, jobs_option, seeds_option, zoo_argument
from benchmarks.tables import Row, print_table
from benchmarks.zoo_runs import ONE_THREAD_NO_EVALUATIONS, evaluate, train

PUBLISHED = {"CartPole-v1": 500, "Acrobot-v1": -77, "MountainCar-v0": -101, "LunarLander-v3": 154}  # the Zoo's DQN


def train_and_score(env_id: str, seed: int, games: int, zoo_words: tuple[str, ...]) -> Row:
    run = train(env_id, seed, *ONE_THREAD_NO_EVALUATIONS, *zoo_words)
    scores = evaluate(run.folder, games)["scores"]
    return {"mean": round(statistics.fmean(scores), 1), "deviation": round(statistics.pstdev(scores), 1)}


@click.command()
@envs_option(PUBLISHED)
@seeds_option(1, 2, 3)
@games_option(200)
@jobs_option(2)
@zoo_argument
def classic(env_ids: list[str], seeds: list[int], games: int, jobs: int, zoo_words: tuple[str, ...]) -> None:
    """The classic control entries, beside the Zoo's published DQN."""
    cases = [{"env_id": env_id, "seed": seed} for env_id in env_ids for seed in seeds]
    with ThreadPoolExecutor(jobs) as pool:
        runs = list(pool.map(lambda case: kept(train_and_score, **case, games=games, zoo_words=zoo_words), cases))
    rows = [run | {"published DQN": PUBLISHED[run["env_id"]]} for run in runs]
    print_table(rows, "env_id", "seed", "mean", "deviation", "published DQN")
