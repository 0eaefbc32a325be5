"""The shipped entries of CartPole and Pong, with actors and no other change."""

import argparse
import statistics
from functools import partial

import gymnasium as gym
from common import PONG, RESULTS, final_model, game_scores, mean_score, report, zoo_train
from ledger import Ledger, Row, fingerprint

GAMES = {"CartPole-v1": 200, PONG: 100}


def train_and_score(env: str, seed: int, actors: int, **_: object) -> Row:
    run, _wall = zoo_train(RESULTS / "actor_scores", "ndqn", env, seed, "-params", f"actors:{actors}")
    model = final_model(run, env)
    if env == PONG:
        score = statistics.fmean(game_scores(model, env, GAMES[env]))
    else:
        score = mean_score(model, partial(gym.make, env), GAMES[env])
    return {"steps": model.num_timesteps, "score": round(score, 2)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", default=list(GAMES), choices=GAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[41, 42, 43, 44, 45])
    parser.add_argument("--actors", type=int, default=4)
    args = parser.parse_args()

    cases = [
        {"env": env, "seed": seed, "actors": args.actors, "settings": fingerprint("ndqn", env)}
        for env in args.envs
        for seed in args.seeds
    ]
    report("actor_scores", [Ledger("actor_scores").kept(case, partial(train_and_score, **case)) for case in cases])
