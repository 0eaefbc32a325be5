"""The `drq_eps` preset on Atari-100k, beside the scores published for DrQ(ε)."""

import argparse
import multiprocessing
import statistics
from functools import partial

import torch as th
from atari_100k import AGENTS, DRQ_DEVIATIONS, PUBLISHED
from common import RESULTS, final_model, game_scores, report, zoo_train
from ledger import Ledger, Row, fingerprint


def run(game: str, seed: int) -> Row:
    th.set_num_threads(1)
    env_id, flags = f"{game}NoFrameskip-v4", ["-conf", "drq_eps", "--num-threads", "1", "--eval-freq", "-1"]
    folder, seconds = zoo_train(RESULTS / "reproduction" / f"{game}-{seed}", "ndqn", env_id, seed, *flags)
    return {"seconds": round(seconds), "scores": game_scores(final_model(folder, env_id), env_id, 100)}


def mean_score(game: str, seed: int) -> float:
    case = {"game": game, "seed": seed, "settings": fingerprint("drq_eps")}
    return statistics.fmean(Ledger("reproduction").kept(case, partial(run, game, seed))["scores"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", choices=DRQ_DEVIATIONS, default=["Pong", "Assault"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    args = parser.parse_args()
    cases = [(game, seed) for game in args.games for seed in args.seeds]
    with multiprocessing.get_context("spawn").Pool() as pool:
        means = dict(zip(cases, pool.starmap(mean_score, cases, chunksize=1), strict=True))
    rows = [
        {"game": game}
        | {f"seed {seed}": round(means[game, seed], 1) for seed in args.seeds}
        | {"published": f"{PUBLISHED[game][AGENTS.index('DrQ(ε)')]} ± {DRQ_DEVIATIONS[game]}"}
        for game in args.games
    ]
    report("reproduction", rows)
