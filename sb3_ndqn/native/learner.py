"""The Learner that uses the kernels wherever they give what torch would, and hands the rest to torch's."""

from collections.abc import Iterator
from functools import partial
from typing import cast

import numpy as np
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.learning.learner import Report, Update, UpdateRule
from sb3_ndqn.learning.metrics import Metrics
from sb3_ndqn.learning.phases import PhaseClock
from sb3_ndqn.learning.targets import MARGIN
from sb3_ndqn.learning.torch_learner import TorchLearner
from sb3_ndqn.native.batches import draw, with_shifts
from sb3_ndqn.native.evaluator import Evaluator
from sb3_ndqn.native.network import NO_BACKGROUND, compiled, find_background
from sb3_ndqn.native.plan import Plan
from sb3_ndqn.native.records import Batch, Rule
from sb3_ndqn.native.stepper import Stepper
from sb3_ndqn.networks.heads import Head
from sb3_ndqn.networks.torch_private import q_net_of, target_of
from sb3_ndqn.replay.replay import Replay
from sb3_ndqn.spaces.observations import Observation
from sb3_ndqn.transition import Cells

# The share of pixels off the background up to which the kernels are clearly ahead of torch's dense convolutions.
MAX_DENSITY = 0.25
_BYTES_DRAWN_TOGETHER = 2**21


class NativeLearner:
    def __init__(self, policy: DQNPolicy, fallback: TorchLearner, metrics: Metrics, clock: PhaseClock) -> None:
        self._policy, self._torch, self._metrics, self._clock = policy, fallback, metrics, clock
        self._actor, self._predictor = Evaluator(), Evaluator()
        self._stepper: Stepper | None = None
        self._is_in_use = False  # as of the last look. Acting and syncs go with the updates.

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_stepper": None}  # a copy must not keep addresses

    def why_torch(self, rule: UpdateRule) -> str | None:
        stepper = self._current_stepper()
        lacking = _lacking(rule, stepper.online.plan) or stepper.lacking or stepper.adam.lacking(self._policy.optimizer)
        self._is_in_use = lacking is None
        return lacking and f"the kernels lack {lacking}"

    def updates(
        self, replay: Replay, count: int, batch_size: int, rule: UpdateRule, rng: np.random.Generator
    ) -> Iterator[Update]:
        if not self._is_in_use:
            yield from self._torch.updates(replay, count, batch_size, rule, rng)
            return
        stepper = cast(Stepper, self._stepper)
        plan = cast(Plan, stepper.online.plan)
        row_bytes = plan.inputs.flat_width * (1 if plan.convs else 4)
        merges = replay.draws_alike and not rule.augment
        together = max(_BYTES_DRAWN_TOGETHER // (row_bytes * batch_size), 1) if merges else 1
        for done in range(0, count, together):
            merged = min(together, count - done)
            (batch, cells, for_torch), background, density = draw(replay, batch_size * merged, plan), NO_BACKGROUND, 0.0
            if batch is not None and plan.convs:
                batch = with_shifts(batch, plan, rule.augment["shift"], rng) if rule.augment else batch
                background, density = find_background(batch.obs)
            self._clock.lap("sample")
            if batch is None or density > MAX_DENSITY:
                yield from self._torch.updates_for(for_torch(), merged, rule, rng)
            else:
                yield partial(self._step, stepper, batch, _plain(rule), background, merged, cells)

    def sync_target(self, tau: float) -> None:
        if self._is_in_use and (stepper := self._current_stepper()).lacking is None:
            stepper.sync_target(tau)
        else:
            self._torch.sync_target(tau)

    def publish(self) -> None:
        self._torch.publish()

    def unpublish(self) -> None:
        self._torch.unpublish()

    def acting_values(self, obs: Observation, rng: np.random.Generator) -> np.ndarray:
        acting = self._torch.acting
        values = self._actor.for_batch(acting.network, acting.shrunk(obs)) if self._is_in_use else None
        return self._torch.acting_values(obs, rng) if values is None else values[:, None]

    def quick_values(self, network: nn.Module, obs: Observation) -> tuple[np.ndarray, bool] | None:
        return self._predictor.for_user(network, obs) if self._is_in_use else None

    def state_dict(self) -> StateDict:
        return self._torch.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self._torch.load_state_dict(state)

    def _current_stepper(self) -> Stepper:
        known = self._stepper
        online = compiled(q_net_of(self._policy), known.online if known else None)
        target = compiled(target_of(self._policy), known.target if known else None)
        if known is None or online is not known.online or target is not known.target:
            known = self._stepper = Stepper(online, target)
        return known

    def _step(
        self, stepper: Stepper, batch: Batch, rule: Rule, background: np.ndarray, count: int, cells: Cells | None
    ) -> Report | None:
        stepper.step(batch, rule, background, len(batch.actions) // count, self._policy.optimizer)
        self._metrics.add_totals(batch.totals.tolist(), count)
        return None if cells is None else Report(cells, batch.priorities)


def _lacking(rule: UpdateRule, plan: Plan | None) -> str | None:
    objective = rule.objective
    if type(objective.head) is not Head:
        return f"the head {type(objective.head).__name__}"
    if not isinstance(objective.td_loss.kind, str):
        return "a function as loss"
    if objective.extra_loss is not None:
        return "extra_loss"
    if rule.augment and plan is not None and (not plan.convs or plan.inputs.centering is not None):
        return "augment with center_frames" if plan.convs else "augment without convolutions"  # they shift only bytes
    return None


def _plain(rule: UpdateRule) -> Rule:
    objective, loss = rule.objective, rule.objective.td_loss
    delta = 0.0 if loss.kind == "mse" else loss.huber_delta
    numbers = delta, rule.max_grad_norm, objective.conservative, objective.imitation, MARGIN, *objective.units
    soft = {name: float(cast(float, value)) for name, value in (objective.munchausen or {}).items()}
    return Rule(bool(objective.double), *map(float, numbers), **soft)
