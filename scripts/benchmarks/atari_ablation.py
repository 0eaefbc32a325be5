"""What five parts give to the `fast` preset, on games with sticky actions.

Changing one part at a time would need many more runs. Here each round trains a game on eight mixes of the parts. Every
part is in four of them, and every pair of parts in two, so all eight runs count towards each part's comparison.
"""

import argparse
import multiprocessing
import statistics
from functools import partial
from itertools import chain

import torch as th
from atari_100k import normalized
from common import RESULTS, compile_kernels, final_model, game_scores, report, zoo_train
from ledger import Ledger, Row, fingerprint
from scipy.linalg import hadamard

from sb3_ndqn.report.statistics import Estimate, Scores, chance_of_improvement, interquartile_mean

GAMES = ["Qbert", "Seaquest", "Breakout", "Boxing"]
STEPS = 150_000
# The preset's own schedules, which would otherwise shrink with the run.
SCHEDULES = ["learning_rate:{0:0.0009,400000:0}", "epsilon:{0:1,14000:0.005}"]
# The `-params` with each part, and without it.
PARTS = {
    "third convolution": (["torso:{'kind':'compact','convs':[[16,4,2],[32,4,2],[64,3,2]]}"], ["torso:'compact'"]),
    "munchausen": (["munchausen:{'tau':0.01,'alpha':0.8}", "double:False"], ["munchausen:False", "double:True"]),
    "10 steps, not 5": (["n_steps:10"], ["n_steps:5"]),
    "gamma 0.98, not 0.99": (["gamma:0.98"], ["gamma:0.99"]),
    "average_weights": (["average_weights:300"], ["average_weights:0"]),
}


def cases_of(game: str, round_: int) -> list[Row]:
    """Every other game and round has the opposite mixes, so that two parts' joint effect is not taken for a third's."""
    signs = hadamard(8)[:, 1 : 1 + len(PARTS)] * (-1) ** (GAMES.index(game) + round_)
    mixes = [[part for part, sign in zip(PARTS, row, strict=True) if sign > 0] for row in signs]
    return [{"game": game, "seed": seed, "parts": mix} for seed, mix in enumerate(mixes, 401 + 8 * round_)]


def run(case: Row) -> Row:
    th.set_num_threads(1)
    env_id, folder = f"ALE/{case['game']}-v5", RESULTS / "atari_ablation" / f"{case['game']}-{case['seed']}"
    params = [param for part, choices in PARTS.items() for param in choices[part not in case["parts"]]]
    flags = ["-conf", "fast", "-n", str(STEPS), "--num-threads", "1", "--eval-freq", "-1"]
    folder, seconds = zoo_train(folder, "ndqn", env_id, case["seed"], *flags, "-params", *SCHEDULES, *params)
    return {"seconds": round(seconds), "scores": game_scores(final_model(folder, env_id), env_id, 10)}


def measured(case: Row) -> Row:
    overridden = {param.split(":")[0] for param in chain(SCHEDULES, *chain(*PARTS.values()))}
    protocol = {"steps": STEPS, "settings": fingerprint("fast", without=overridden)}
    return Ledger("atari_ablation").kept(case | protocol, partial(run, case))


def on_human_scale(runs: list[Row]) -> Scores:
    games = dict.fromkeys(each["game"] for each in runs)
    return [normalized(game, [statistics.fmean(r["scores"]) for r in runs if r["game"] == game]) for game in games]


def with_interval(estimate: Estimate) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*estimate)


def comparison(part: str, runs: list[Row]) -> Row:
    having, lacking = ([each for each in runs if (part in each["parts"]) == has] for has in (True, False))
    return {
        "part": part,
        "IQM with": with_interval(interquartile_mean(on_human_scale(having))),
        "IQM without": with_interval(interquartile_mean(on_human_scale(lacking))),
        "chance of a win": with_interval(chance_of_improvement(on_human_scale(having), on_human_scale(lacking))),
        "time": round(sum(each["seconds"] for each in having) / sum(each["seconds"] for each in lacking), 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", choices=GAMES, default=GAMES)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    compile_kernels()
    cases = [case for round_ in range(args.rounds) for game in args.games for case in cases_of(game, round_)]
    with multiprocessing.get_context("spawn").Pool() as pool:
        runs = pool.map(measured, cases, chunksize=1)
    report("atari_ablation", [comparison(part, runs) for part in PARTS], cpus=sorted({each["cpu"] for each in runs}))
