"""What a model must be like for the kernels to compute what torch would. Each lack is named for the user."""

import torch as th
from torch import nn

from sb3_ndqn.config.options import Config
from sb3_ndqn.networks import torch_private
from sb3_ndqn.networks.q_network import QNetwork, depends_on_mode

_KNOWN_PACKAGES = ("sb3_ndqn.", "stable_baselines3.", "torch.nn.modules.")


class UnsupportedError(ValueError):
    """The kernels lack something. The message names it, in words that can follow "the kernels lack"."""


def require(condition: object, lacking: str) -> None:
    if not condition:
        raise UnsupportedError(lacking)


def why_not_kernels(config: Config, device: th.device) -> str | None:
    """Name the option or device that rules out the kernels, whatever the network."""
    against = {
        "backend is 'torch'": config.backend == "torch",
        f"the device is {device}": device.type != "cpu",
        "precision is 'bf16'": config.precision == "bf16",
        "compile is on": config.compile,
    }
    return next((reason for reason, holds in against.items() if holds), None)


def require_stock(network: nn.Module) -> None:
    """Refuse a network in which the user has put code that its stated operations leave out."""
    require(type(network) is QNetwork, f"the network {type(network).__name__}")
    require(not any(torch_private.GLOBAL_HOOKS), "global hooks")
    for name, module in network.named_modules(prefix="q_net"):
        kind = type(module)
        require(kind.__module__.startswith(_KNOWN_PACKAGES), f"the {kind.__name__} at {name}")
        require(not any(torch_private.hooks(module)), f"the hook on {name}")
        is_overridden = any(callable(getattr(kind, key, None)) for key in vars(module))
        require(kind.forward.__module__.startswith(_KNOWN_PACKAGES) and not is_overridden, f"the method set on {name}")
    require(all(map(is_plain, network.parameters())), "weights that are not contiguous float32 on the CPU")
    require(all(each.is_cpu for each in network.buffers()), "buffers that are not on the CPU")
    require(not depends_on_mode(network), "dropout, batch norm and spectral norm")


def is_plain(tensor: object) -> bool:
    return isinstance(tensor, th.Tensor) and tensor.dtype == th.float32 and tensor.is_cpu and tensor.is_contiguous()


def can_compile() -> bool:
    """Say whether Numba's compiler is on. The kernels call LLVM directly, so they cannot run as plain Python."""
    import numba  # slow to import, and of no use to a model on torch

    return not numba.config.DISABLE_JIT
