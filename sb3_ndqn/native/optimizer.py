"""Torch's Adam as the kernels see it. Its moments and step counts stay where torch keeps them."""

from itertools import chain
from operator import attrgetter

import numpy as np
import torch as th
from torch import Tensor

from sb3_ndqn.common import torch_private
from sb3_ndqn.native.plan import is_plain
from sb3_ndqn.native.records import PARAMETER, AdamSettings
from sb3_ndqn.native.workspace import span

_STATE = ("exp_avg", "exp_avg_sq", "step")
_OTHER_RULES = ("amsgrad", "maximize", "differentiable", "capturable")
_requires_grad = attrgetter("requires_grad")


class SharedAdam:
    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters, self._ids = parameters, list(map(id, parameters))
        self.gradients = {parameter: th.zeros_like(parameter) for parameter in parameters}
        self._table = np.zeros(len(parameters), PARAMETER)
        self._alive: list[Tensor] = []
        self._places: list[int] = []

    def lacking(self, optimizer: th.optim.Optimizer) -> str | None:
        """What keeps the kernels from stepping as this optimiser would."""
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
        if torch_private.any_has_hooks(self._parameters):
            return "hooks on parameters"
        return None

    def table(self, optimizer: th.optim.Optimizer) -> np.ndarray:
        """Where the optimiser's state lies now. It is made if there is none yet, as torch makes it."""
        states = []
        for parameter, gradient in self.gradients.items():
            if parameter.grad is not gradient:
                parameter.grad = gradient
            states.append(state := optimizer.state[parameter])
            if not state:
                state.update(step=th.tensor(0.0), exp_avg=th.zeros_like(gradient), exp_avg_sq=th.zeros_like(gradient))
        if [state[key].data_ptr() for state in states for key in _STATE] != self._places:
            self._bind(states)
        return self._table

    def _bind(self, states: list[dict[str, Tensor]]) -> None:
        self._alive = []
        for index, (parameter, state) in enumerate(zip(self._parameters, states, strict=True)):
            if (shapes := [state[key].shape for key in _STATE[:2]]) != [parameter.shape] * 2:
                raise ValueError(f"The optimiser has moments of shape {shapes[0]} for weights of {parameter.shape}.")
            state.update({key: state[key].cpu().float().contiguous() for key in _STATE if not is_plain(state[key])})
            tensors = [parameter, self.gradients[parameter], *(state[key] for key in _STATE)]
            self._table[index] = tuple(map(span, tensors))
            self._alive += [tensor.detach() for tensor in tensors]
        self._places = [state[key].data_ptr() for state in states for key in _STATE]


def adam_settings(optimizer: th.optim.Optimizer, max_norm: float) -> AdamSettings:
    (group,) = optimizer.param_groups
    decays = (0, group["weight_decay"]) if group.get("decoupled_weight_decay") else (group["weight_decay"], 0)
    return AdamSettings._make(map(float, chain([group["lr"]], group["betas"], [group["eps"]], decays, [max_norm])))
