"""d3rlpy's DiscreteCQL on a log, for offline.py. It prints its CPU seconds and its score as JSON on the last line."""

import json
import sys
import time

import d3rlpy
import gymnasium as gym
import numpy as np
import torch as th
from d3rlpy.logging import NoopAdapterFactory

if __name__ == "__main__":
    path, env_id, job = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    th.set_num_threads(1)
    d3rlpy.seed(job["seed"])
    env, log = gym.make(env_id), np.load(path)
    th.optim.Adam([th.zeros(1, requires_grad=True)])  # the first optimiser sets off slow imports
    start = time.process_time()
    timeouts = log["truncations"] & ~log["terminations"]
    dataset = d3rlpy.dataset.MDPDataset(
        log["observations"], log["actions"], log["rewards"], log["terminations"], timeouts
    )
    cql = d3rlpy.algos.DiscreteCQLConfig().create(device="cpu:0")
    cql.fit(dataset, job["updates"], job["updates"], show_progress=False, logger_adapter=NoopAdapterFactory())
    cost = round(time.process_time() - start, 1)
    scores = []
    for game in job["games"]:
        (obs, _), score, is_over = env.reset(seed=game), 0.0, False
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(int(cql.predict(obs[None])[0]))
            score, is_over = score + float(reward), terminated or truncated
        scores.append(score)
    print(json.dumps({"method": f"d3rlpy {d3rlpy.__version__}", "CPU seconds": cost, "score": float(np.mean(scores))}))
