"""Updates of a recurrent network. One pass over the sequences serves both ends of every transition."""

from typing import Any, cast

import numpy as np
import torch as th
from torch import Tensor

from sb3_ndqn.learning.learner import UpdateRule
from sb3_ndqn.learning.torch_learner import Batch, TorchLearner
from sb3_ndqn.networks.network import Draws
from sb3_ndqn.transition import Sample, Sequences


class RecurrentLearner(TorchLearner):
    @th.no_grad()
    def prepare(self, sample: Sample, rule: UpdateRule, rng: np.random.Generator) -> Batch:
        self._follow_layers()
        target: Any = self._policy.q_net_target
        sequences, objective = cast(Sequences, sample.sequences), rule.objective
        inputs = self._inputs(sequences.observations, rule, rng)
        draws, next_draws, target_draws = (target.draw(len(sample.actions), rng) for _ in range(3))
        with self._autocast():
            features = target.remembering(inputs, sequences)
            chooser = target_next = target.from_features(features[sequences.after], target_draws).float()
            if target_draws.fractions is not None and not objective.double:
                chooser = target.from_features(features[sequences.after], Draws(target_draws.noise)).float()
            target_now = target.from_features(features[sequences.now], target_draws) if objective.munchausen else None
        lesson = objective.lesson(sample, target_next, target_now, draws.fractions)
        return Batch(inputs, inputs, draws, next_draws, chooser, lesson, sequences)

    def _online_passes(self, batch: Batch, double: bool) -> tuple[Tensor, Tensor]:
        online: Any = self._policy.q_net
        sequences, chooser = cast(Sequences, batch.sequences), batch.target_chooser
        features = online.remembering(batch.inputs, sequences)
        if double:
            with th.no_grad():
                chooser = online.from_features(features[sequences.after], batch.next_draws).float()
        return online.from_features(features.index_select(0, sequences.now), batch.draws).float(), chooser
