"""Torch's Adam as the kernels see it. Its moments and step counts stay where torch keeps them."""

from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter, is_not, itemgetter

import numpy as np
import torch as th
from torch import Tensor

from sb3_ndqn.native.arena import span
from sb3_ndqn.native.records import PIECE, AdamSettings
from sb3_ndqn.native.support import is_plain
from sb3_ndqn.networks import torch_private

_exists = partial(is_not, None)
_PIECE = 2**14  # numbers in one task
_STATE = ("exp_avg", "exp_avg_sq", "step")
_OTHER_RULES = ("amsgrad", "maximize", "differentiable", "capturable")
_requires_grad, _gradient, _moments_and_step = attrgetter("requires_grad"), attrgetter("grad"), itemgetter(*_STATE)


class SharedAdam:
    def __init__(self, gradients: Mapping[Tensor, Tensor]) -> None:
        self._parameters, self._ids = list(gradients), list(map(id, gradients))
        self._gradients = gradients  # each `.grad` is only a view of these, so that nothing done to it can free them
        self._table = np.zeros(0, PIECE)
        self._alive: list[Tensor] = []
        self._seen: list[int] | None = None
        self._hooks_made = -1  # when the parameters were last found to have none

    def lacking(self, optimizer: th.optim.Optimizer) -> str | None:
        """Name what keeps the kernels from stepping as this optimiser would."""
        groups = optimizer.param_groups
        if type(optimizer) not in (th.optim.Adam, th.optim.AdamW):
            return f"the optimiser {type(optimizer).__name__}"
        if not all(map(_requires_grad, self._parameters)):
            return "frozen layers"
        if len(groups) != 1 or list(map(id, groups[0]["params"])) != self._ids:
            return "an optimiser of other parameters than the network's, or of several groups"
        if any(map(groups[0].get, _OTHER_RULES)):
            return f"Adam's {next(filter(groups[0].get, _OTHER_RULES))}"
        if "step" in vars(optimizer) or "zero_grad" in vars(optimizer) or torch_private.optimizer_has_hooks(optimizer):
            return "hooks and schedulers on the optimiser"
        if self._hooks_made != torch_private.hooks_made():
            if torch_private.any_has_hooks(self._parameters):
                return "hooks on parameters"
            self._hooks_made = torch_private.hooks_made()
        return None

    def table(self, optimizer: th.optim.Optimizer) -> np.ndarray:
        """Return where the optimiser's state lies now. If there is none yet, make it as torch would."""
        if self._look(optimizer) != self._seen:
            self._bind(optimizer)
            self._seen = self._look(optimizer)
        return self._table

    def _look(self, optimizer: th.optim.Optimizer) -> list[int]:
        state = chain.from_iterable(map(_moments_and_step, filter(None, optimizer.state.values())))
        gradients = filter(_exists, map(_gradient, self._parameters))
        return [*map(id, optimizer.state), *map(Tensor.data_ptr, chain(state, gradients))]

    def _bind(self, optimizer: th.optim.Optimizer) -> None:
        self._alive, pieces = [], []
        for parameter, gradient in self._gradients.items():
            parameter.grad, state = gradient.detach(), optimizer.state[parameter]
            if not state:
                state.update(step=th.tensor(0.0), exp_avg=th.zeros_like(gradient), exp_avg_sq=th.zeros_like(gradient))
            if (shapes := [state[key].shape for key in _STATE[:2]]) != [parameter.shape] * 2:
                raise ValueError(f"The optimiser has moments of shape {shapes[0]} for weights of {parameter.shape}.")
            state.update({key: state[key].cpu().float().contiguous() for key in _STATE if not is_plain(state[key])})
            tensors = [tensor.detach().view(-1) for tensor in (parameter, gradient, *_moments_and_step(state))]
            self._alive += tensors
            for start in range(0, parameter.numel(), _PIECE):
                spans = (span(tensor[start : start + _PIECE]) for tensor in tensors[:-1])
                pieces.append((start == 0, 0.0, *spans, span(tensors[-1])))
        self._table = np.array(pieces, PIECE)


def adam_settings(optimizer: th.optim.Optimizer, weight_decay: float) -> AdamSettings:
    """Return the optimiser's settings, with the model's own `weight_decay` on top of any that it has."""
    (group,) = optimizer.param_groups
    l2, decay = (0, group["weight_decay"]) if group.get("decoupled_weight_decay") else (group["weight_decay"], 0)
    return _settings(*map(float, (group["lr"], *group["betas"], group["eps"], l2, decay + weight_decay)))


_settings = lru_cache(16)(AdamSettings)  # equal settings are then one object, to which a call can stay bound
