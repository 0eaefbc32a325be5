"""The Learner: everything between the replay and the weights."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import islice

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ndqn.acting.weights import PlayingWeights
from sb3_ndqn.aliases import StateDict
from sb3_ndqn.config.options import Config
from sb3_ndqn.learning import autoscale
from sb3_ndqn.learning.fused import FusedUpdates, is_fusable
from sb3_ndqn.learning.metrics import Metrics
from sb3_ndqn.learning.objective import Objective
from sb3_ndqn.learning.optimizer import fuse
from sb3_ndqn.learning.phases import PhaseClock
from sb3_ndqn.learning.probes import probe_objective
from sb3_ndqn.learning.runner import Runner
from sb3_ndqn.learning.updates import Updates
from sb3_ndqn.native.batches import compile_sampler
from sb3_ndqn.native.engine import NativeEngine
from sb3_ndqn.native.support import why_not_kernels
from sb3_ndqn.networks.network import as_network
from sb3_ndqn.networks.torch_private import q_net_of, target_of
from sb3_ndqn.networks.watch import LayerWatch, Tether
from sb3_ndqn.replay.replay import Replay

_UPDATES_PER_DEVICE_READ = 100
SetRate = Callable[[th.optim.Optimizer], None]


class Learner:
    """Trains a policy on the quickest backend that computes what the Config asks for.

    :param weights: Those that play. The Learner moves their average, and holds them still while updates run beside.
    :param log: Gets the means of the updates' metrics, whenever those are read
    """

    def __init__(
        self,
        policy: DQNPolicy,
        config: Config,
        weights: PlayingWeights,
        metrics: Metrics,
        clock: PhaseClock,
        log: Callable[[dict[str, float]], None],
    ) -> None:
        fuse(policy.optimizer, policy.optimizer_kwargs)
        self.rng = np.random.default_rng(0)  # for the noise, fractions and shifts of updates
        self.why_torch: str | None = None  # as of the latest `choose_backend`
        self._policy, self._weights, self._metrics, self._clock, self._log = policy, weights, metrics, clock, log
        self._is_on_cpu = policy.device.type == "cpu"
        self._ruled_out = why_not_kernels(config, policy.device)
        self._runner = Runner(weights, config.parallel, lags=policy.device.type == "cuda")
        self._updates = Updates(policy, config, metrics, clock)
        self._native: NativeEngine | None = None
        self._target: Tether | None = None
        self._layers = LayerWatch(policy)
        self._has_background = False
        self.configure(config)

    def check(self, config: Config, masked: bool) -> None:
        """Refuse settings under which no update could be taken, or none on the backend that they demand."""
        self.wait()
        probe_objective(Objective(config, as_network(self._policy.q_net)), self._policy, config.downscale, masked)
        if config.backend == "native" and (reason := self._find_why_torch(config)):
            raise ValueError(f"backend='native' cannot be used, as {reason}. Change that, or set backend='auto'.")

    def configure(self, config: Config) -> None:
        """Follow these settings from the next update on."""
        self._config = config
        self._updates.configure(config)
        fuses = is_fusable(config, has_branches=as_network(q_net_of(self._policy)).branches.sizes is not None)
        self._fused = FusedUpdates(config, self._updates, self._metrics, self._clock) if fuses else None
        self._has_scales = autoscale.has_scales(self._policy)

    def choose_backend(self) -> str:
        """Look at the networks and the optimiser afresh, and return "native" or "torch"."""
        self.why_torch = self._find_why_torch(self._config)
        return "torch" if self.why_torch else "native"

    def train(self, replay: Replay, count: int, batch_size: int, done: int, set_rate: SetRate) -> None:
        """Start `count` updates, after `done` others. `set_rate` is called once all earlier ones have ended."""
        self._follow_layers()
        if not self._has_background:
            autoscale.fit_background(self._policy, replay)
            self._has_background = True
        last = done + count
        while (count := last - done) > 0:
            if self._has_scales:
                since_fit = done % autoscale.UPDATES_PER_FIT
                count = min(count, autoscale.UPDATES_PER_FIT - since_fit)
                if since_fit == 0:
                    self.log_metrics()  # in the units that they have
                    autoscale.fit_scales(self._policy, replay, self._config)
            self._start(replay, count, batch_size, set_rate)
            if self._config.average_weights:
                self._runner.then(self._weights.averaging(done, count, self._config.average_weights))
                self._clock.lap("update")
            done += count
        if self._is_on_cpu and not self._runner.pending:  # here, reading them waits for nothing
            self.log_metrics()

    def sync_target(self) -> None:
        """Move the target network the share `tau` of the way to the online one."""
        self.wait()
        online, target = q_net_of(self._policy), target_of(self._policy)
        if self._target is None or not self._target.joins(online, target):
            self._target = Tether(online, target, buffers="running_")
        self._target.pull(self._config.tau)
        self._clock.lap("update")

    def wait(self) -> None:
        """Return once no update is touching the weights."""
        self._runner.wait()

    def running(self) -> AbstractContextManager[None]:
        """Enclose a call of `learn`: start the thread of `parallel`, and finish its work at the end."""
        return self._runner.running()

    def log_metrics(self) -> None:
        """Wait for the updates, and hand on the means of their metrics. This raises if they have diverged."""
        self.wait()
        network = as_network(q_net_of(self._policy))
        if means := self._metrics.take(network.units):
            network.head.check_range(means["train/mean_max_q"])
            self._log(means)

    def state_dict(self) -> StateDict:
        return {"rng": self.rng.bit_generator.state, "runner": self._runner.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self.rng.bit_generator.state = state["rng"]
        self._runner.load_state_dict(state["runner"])

    def _start(self, replay: Replay, count: int, batch_size: int, set_rate: SetRate) -> None:
        native = self._native if self.choose_backend() == "native" else None
        fused = self._fused if native and native.can_fuse else None
        if native and self._config.prioritized:
            compile_sampler(replay)
        if not self._config.parallel:
            self._get_ready(set_rate)
            if native and fused and not (count := fused.take_at_once(native, replay, count, batch_size, self.rng)):
                return
        jobs = (fused or self._updates).jobs(native or self._updates.torch, replay, count, batch_size, self.rng)  # type: ignore[arg-type]
        ready = list(islice(jobs, self._runner.jobs_ahead))
        if self._config.parallel:  # whose draws need not wait for the last rollout's updates
            self._get_ready(set_rate)
        while ready:
            self._runner.start(ready, replay)
            self._clock.lap("update")
            ready = list(islice(jobs, self._runner.jobs_ahead))

    def _get_ready(self, set_rate: SetRate) -> None:
        self.wait()
        if len(self._metrics) >= _UPDATES_PER_DEVICE_READ:
            self.log_metrics()
        self._policy.set_training_mode(True)
        set_rate(self._policy.optimizer)
        self._weights.follow_layers()

    def _find_why_torch(self, config: Config) -> str | None:
        if self._ruled_out:
            return self._ruled_out
        if self._native is None or not self._native.is_current():
            self._native = NativeEngine(self._policy)
        lacking = self._native.lacking(shifts=bool(config.augment), has_sequences=bool(config.recurrent))
        return lacking and f"the kernels lack {lacking}"

    def _follow_layers(self) -> None:
        """Take in layers that the user has swapped in, such as a pretrained encoder. Each comes in training mode."""
        if self._layers.sees_change():
            self.wait()
            self._policy.q_net_target.eval()
            self._policy.set_training_mode(False)
            self._layers = LayerWatch(self._policy)
            self.configure(self._config)
