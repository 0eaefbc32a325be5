"""All the names that we take from torch's insides. A test fails here when a release of torch moves one."""

from importlib import import_module
from operator import attrgetter

import torch as th
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

DROPOUT = nn.modules.dropout._DropoutNd
copy_each = th._foreach_copy_
lerp_each = th._foreach_lerp_
norm_of_each = th._foreach_norm

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
hooks = attrgetter(*_HOOKS)  # a module's dicts of hooks
members = attrgetter("_modules", "_parameters", "_buffers")  # and of what it holds
_OPTIMIZER_HOOKS = attrgetter("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")(
    import_module("torch.optim.optimizer")
)
_TENSOR_HOOKS = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


def q_net_of(policy: nn.Module) -> nn.Module:
    """Return `policy.q_net` without torch's lookup of attributes, which is too slow for every step."""
    return policy._modules["q_net"]  # type: ignore[return-value]


def target_of(policy: nn.Module) -> nn.Module:
    return policy._modules["q_net_target"]  # type: ignore[return-value]


def player_of(policy: nn.Module) -> nn.Module:
    """Return the network that chooses actions: the average of the online one, if the policy keeps that."""
    return policy._modules.get("q_net_average", policy._modules["q_net"])  # type: ignore[return-value]


def uncompiled(module: object) -> object:
    """Return the module that `torch.compile` has wrapped. Anything else is returned as it is."""
    return getattr(module, "_orig_mod", module)


def as_if_uncompiled(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give a state dict the names that it would have if `torch.compile` had wrapped none of its modules."""
    if not any("_orig_mod." in name for name in weights):
        return weights  # with the metadata that torch hangs on it
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in weights.items()}


def hooks_made() -> int:
    """Count the hooks of any kind that this process has ever registered."""
    return RemovableHandle.next_id


def optimizer_has_hooks(optimizer: th.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or any(_OPTIMIZER_HOOKS))


def any_has_hooks(tensors: list[Tensor]) -> bool:
    return any(map(_TENSOR_HOOKS[0], tensors)) or any(map(_TENSOR_HOOKS[1], tensors))
