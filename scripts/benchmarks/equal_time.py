"""The `fast` preset of a commit and of the working tree, with the same minutes each, on games with sticky actions.

The two train side by side, each held to one core.
"""

import os
import statistics
import subprocess
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch as th
from atari_100k import AGENTS, PUBLISHED, normalized
from commits import WORKING_TREE, commit_parser, export
from common import RESULTS, compile_kernels, final_model, game_scores, report, zoo_train
from ledger import Ledger, Row, fingerprint
from scipy.stats import trim_mean

GAMES = ["Assault", "Asterix", "Jamesbond", "KungFuMaster", "MsPacman", "RoadRunner"]  # none was used for tuning


def run(case: Row, side: str, tree: Path, core: int) -> Row:
    """In a process of its own, whose core and import path the Zoo's inherits."""
    os.sched_setaffinity(0, {core})
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (tree, Path(__file__).parent)))
    th.set_num_threads(1)
    env_id, deadline = f"ALE/{case['game']}-v5", {"deadline.Deadline": {"minutes": case["minutes"]}}
    flags = ["-conf", str(tree / "hyperparams/fast.yml"), "--num-threads", "1", "--eval-freq", "-1"]
    flags += ["-params", f"callback:[{deadline}]"]
    folder, _ = zoo_train((RESULTS / "equal_time" / side).resolve(), "ndqn", env_id, case["seed"], *flags, cwd=tree)
    model = final_model(folder, env_id)
    return {"steps": model.num_timesteps, "scores": game_scores(model, env_id, case["games"])}


def compare(case: Row, trees: dict[str, Path]) -> Row:
    cores = sorted(os.sched_getaffinity(0))[:2]
    with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
        return dict(zip(trees, pool.map(partial(run, case), trees, trees.values(), cores), strict=True))


if __name__ == "__main__":
    parser = commit_parser(__doc__)
    parser.add_argument("--games", nargs="+", default=GAMES)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seeds", nargs="+", type=int, default=[501])
    parser.add_argument("--eval-games", type=int, default=30)
    args = parser.parse_args()

    commit = subprocess.check_output(
        ["git", "rev-parse", "--short=7", args.commit], cwd=WORKING_TREE, text=True
    ).strip()
    protocol = {"commit": commit, "settings": fingerprint("fast"), "minutes": args.minutes, "games": args.eval_games}
    cases = [{"game": game, "seed": seed} | protocol for seed in args.seeds for game in args.games]
    with TemporaryDirectory() as exported:
        export(commit, Path(exported), "sb3_ndqn", "hyperparams")
        trees = {"then": Path(exported), "now": WORKING_TREE}
        for tree in trees.values():
            compile_kernels(tree)
        pairs = [Ledger("equal_time").kept(case, partial(compare, case, trees)) for case in cases]

    def measured(side: str, game: str, key: str) -> list[float]:
        return [float(np.mean(pair[side][key])) for pair in pairs if pair["game"] == game]

    columns = {side: {game: measured(side, game, "scores") for game in args.games} for side in trees}
    if PUBLISHED.keys() >= set(args.games):
        for at, agent in enumerate(AGENTS):
            columns[f"{agent}, 100k steps, not sticky"] = {game: [PUBLISHED[game][at]] for game in args.games}
    rows: list[Row] = [
        {"game": game}
        | {name: round(statistics.fmean(scores[game]), 1) for name, scores in columns.items()}
        | {"steps": " and ".join(f"{statistics.fmean(measured(side, game, 'steps')):,.0f}" for side in trees)}
        for game in args.games
    ]
    pooled = {name: np.concatenate([normalized(*each) for each in scores.items()]) for name, scores in columns.items()}
    rows += [{"game": "IQM"} | {name: round(trim_mean(own, 0.25), 3) for name, own in pooled.items()} | {"steps": ""}]
    report("equal_time", rows, cpus=sorted({pair["cpu"] for pair in pairs}))
