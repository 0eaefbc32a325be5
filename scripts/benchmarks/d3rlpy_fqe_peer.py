"""d3rlpy's DiscreteFQE on held-out episodes, for decisions.py. It prints its figures as JSON on the last line."""

import json
import sys
import time
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch as th
from d3rlpy.logging import NoopAdapterFactory

if __name__ == "__main__":
    log, updates = np.load(sys.argv[1]), int(sys.argv[2])
    th.set_num_threads(1)
    d3rlpy.seed(0)
    th.optim.Adam([th.zeros(1, requires_grad=True)])  # the first optimiser sets off slow imports
    start = time.process_time()
    # It asks the policy for its choice in each observation, so that travels as the last number.
    observations = np.column_stack([log["inputs"], log["choices"]]).astype(np.float32)
    policy = SimpleNamespace(impl=SimpleNamespace(predict_best_action=lambda obs: obs[:, -1].long()))
    unit, first_rows = float(log["unit"]), log["first_rows"]
    dataset = d3rlpy.dataset.MDPDataset(observations, log["actions"], log["rewards"] / unit, log["are_last"])
    fqe = d3rlpy.ope.DiscreteFQE(policy, d3rlpy.ope.FQEConfig(gamma=1.0), device="cpu:0")
    fqe.fit(dataset, updates, updates, show_progress=False, logger_adapter=NoopAdapterFactory())
    mean = unit * float(fqe.predict_value(observations[first_rows], log["choices"][first_rows]).mean())
    print(json.dumps({"d3rlpy's mean": mean, "d3rlpy's seconds": round(time.process_time() - start, 1)}))
