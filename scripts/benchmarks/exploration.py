"""The shipped exploration presets beside ε-greedy, on Deep Sea and the sparse chain."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import click
import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.monitor import load_results

from benchmarks.ledger import kept
from benchmarks.options import jobs_option, seeds_option, zoo_argument
from benchmarks.settings import OUTPUT, ROOT
from benchmarks.tables import Row, print_table
from benchmarks.zoo_runs import ONE_THREAD_NO_EVALUATIONS, train

SEA = "ndqn/DeepSea-v0"
CHAIN = "ndqn/SparseChain-v0"
EPSILON = ["-params", "ensemble:1", "bonus:None", "exploration:'epsilon'", "epsilon:None"]
A2C_COUNTS = ["-conf", str(ROOT / "hyperparams/a2c_counts.yml")]
METHODS = {
    SEA: {"ensemble": ["-conf", "ensemble"], "epsilon-greedy": ["-conf", "ensemble", *EPSILON]},
    CHAIN: {
        "counts": ["-conf", "counts"],
        "e_values": ["-conf", "e_values"],
        "lll": ["-conf", "lll"],
        "epsilon-greedy": ["-conf", "counts", *EPSILON],
        "A2C, counts": A2C_COUNTS,
        "A2C, E-values": ["-conf", str(ROOT / "hyperparams/a2c_e_values.yml")],
        "A2C": [*A2C_COUNTS, "-params", "vec_env_wrapper:[]", "callback:[]"],
    },
}
NAMES = list(METHODS[SEA] | METHODS[CHAIN])
PARTS = 20


def search(env_id: str, method: str, seed: int, zoo_words: tuple[str, ...]) -> Row:
    """`shares` holds the share of training episodes that reach the reward, in each twentieth of the steps."""
    words = [*ONE_THREAD_NO_EVALUATIONS, *METHODS[env_id][method], *zoo_words]
    games = load_results(str(train(env_id, seed, *words, algo="a2c" if method.startswith("A2C") else "ndqn").folder))
    found = games["r"] > 0.5
    steps = games["l"].cumsum()
    shares = found.groupby((steps - 1) * PARTS // steps.max()).mean().reindex(range(PARTS), fill_value=0)
    first = int(np.argmax(found)) + 1 if found.any() else "never"
    return {"first": first, "steps": int(steps.max()), "shares": shares.tolist()}


def plot(results: dict[tuple[str, str], list[Row]]) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = dict(zip(METHODS, figure.subplots(1, 2, sharey=True), strict=True))
    for (env_id, method), runs in results.items():
        steps = np.linspace(0, runs[0]["steps"], PARTS + 1)[1:] / 1000
        shares = np.mean([run["shares"] for run in runs], axis=0)
        panels[env_id].plot(steps, shares, "--" if method.startswith("A2C") else "-", label=method)
        panels[env_id].set(title=env_id, xlabel="thousands of steps", xlim=(0, None))
        panels[env_id].legend(fontsize=8)
    panels[SEA].set(ylabel="episodes that reach the reward")
    OUTPUT.mkdir(exist_ok=True)
    figure.savefig(OUTPUT / "exploration.png", dpi=100)


@click.command()
@click.option("--method", "names", type=click.Choice(NAMES), multiple=True, default=NAMES)
@seeds_option(1, 2, 3, 4, 5)
@jobs_option(2)
@zoo_argument
def exploration(names: list[str], seeds: list[int], jobs: int, zoo_words: tuple[str, ...]) -> None:
    """The exploration presets beside ε-greedy.

    The curves go to benchmark-results/exploration.png.
    """
    pairs = [(env_id, method) for env_id, method in product(METHODS, names) if method in METHODS[env_id]]
    cases = [{"env_id": env_id, "method": method, "seed": seed} for env_id, method in pairs for seed in seeds]
    with ThreadPoolExecutor(jobs) as pool:
        finished = list(pool.map(lambda case: kept(search, **case, zoo_words=zoo_words), cases))
    results = {pair: [run for run in finished if (run["env_id"], run["method"]) == pair] for pair in pairs}
    rows = []
    for (env_id, method), runs in results.items():
        firsts = "; ".join(str(run["first"]) for run in runs)
        shares = "; ".join(f"{np.mean(run['shares'][-PARTS // 10 :]):.2f}" for run in runs)
        rows.append({"env": env_id, "method": method, "first found in episode": firsts, "last tenth": shares})
    print_table(rows)
    plot(results)
