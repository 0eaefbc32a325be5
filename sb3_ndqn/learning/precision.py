"""When to compute in bf16, and the copy of the target network that does."""

from copy import deepcopy

import torch as th
from torch import nn

from sb3_ndqn.networks import torch_private
from sb3_ndqn.networks.noisy import NoisyLinear
from sb3_ndqn.networks.streams import Stream


def has_fast_bf16(device: th.device) -> bool:
    """Whether the hardware multiplies bf16 itself. Emulated bf16 is far slower than fp32."""
    if device.type == "cuda":
        return th.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        return torch_private.cpu_has_bf16()
    return False


def uses_bf16(precision: str, device: th.device, network: nn.Module) -> bool:
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cpu":  # it saves little time there, and has not been shown to learn as well
        return False
    # Small fully connected networks lose more to the casts than they gain.
    return has_fast_bf16(device) and any(isinstance(module, nn.Conv2d) for module in network.modules())


class Bf16Copy:
    """A frozen copy of a network, whose weights autocast need not convert at every pass."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._copy = network
        self._fingerprint: list[float] | None = None

    def current(self) -> nn.Module:
        """The copy, made again if the network has changed."""
        parameters = list(self._network.parameters())
        # Writing through `.data`, as SB3's `polyak_update` does, leaves the versions alone, but it moves the biases.
        fingerprint = [*map(torch_private.version, parameters)] + [
            p.detach().sum().item() for p in parameters if p.ndim == 1
        ]
        if fingerprint != self._fingerprint:
            self._fingerprint, self._copy = fingerprint, _converted(self._network)
        return self._copy


def _converted(network: nn.Module) -> nn.Module:
    copy = deepcopy(network).requires_grad_(False)
    outputs = {stream[-1] for stream in copy.modules() if isinstance(stream, Stream)}
    for module in copy.modules():
        if type(module) in (nn.Linear, NoisyLinear, nn.Conv2d) and module not in outputs:
            module.to(th.bfloat16)
    return copy
