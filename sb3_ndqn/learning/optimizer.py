"""The fused optimiser, and a quick step with clipped gradients."""

import torch as th

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.networks import torch_private

_FUSABLE = (th.optim.Adam, th.optim.AdamW)
_VANISHING = 1e-30
_STEPS_BETWEEN_FLUSHES = 64  # too few for a decay of 0.9 to take _VANISHING below 1e-38


def fuse(optimizer: th.optim.Optimizer, chosen: Settings) -> None:
    """Switch a new Adam or AdamW to its fused kernel, unless the user has `chosen` an implementation."""
    if type(optimizer) not in _FUSABLE or {"fused", "foreach", "differentiable"} & chosen.keys():
        return
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    fused = all(p.device.type in ("cpu", "cuda") and p.is_floating_point() for p in parameters)

    # A saved state names the implementation that wrote it, which need not suit this device.
    def keep_implementation(_: th.optim.Optimizer, state: StateDict) -> StateDict:
        return state | {"param_groups": [group | {"fused": fused, "foreach": None} for group in state["param_groups"]]}

    optimizer.load_state_dict(keep_implementation(optimizer, optimizer.state_dict()))
    optimizer.register_load_state_dict_pre_hook(keep_implementation)


def clipped_step(optimizer: th.optim.Optimizer, max_norm: float) -> None:
    """Step, with the gradients scaled down to a total norm of at most `max_norm`."""
    groups = optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"] if parameter.grad is not None]
    if type(optimizer) not in _FUSABLE or not all(group["fused"] for group in groups):
        th.nn.utils.clip_grad_norm_(parameters, max_norm)
        optimizer.step()
        return
    # The fused kernel divides by `grad_scale` as it goes, which saves a pass over the gradients.
    norm = th.linalg.vector_norm(th.stack(torch_private.norm_of_each([parameter.grad for parameter in parameters])))
    optimizer.grad_scale = norm.add_(1e-6).div_(max_norm).clamp_(min=1.0).float()  # type: ignore[attr-defined]
    optimizer.step()
    del optimizer.grad_scale  # type: ignore[attr-defined]


@th.no_grad()
def shrink_weights(optimizer: th.optim.Optimizer, weight_decay: float) -> None:
    """Do what AdamW does before its step, for any optimiser. Frozen layers have no gradients, and stay."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.mul_(1 - group["lr"] * weight_decay)


def flush_vanishing_moments(optimizer: th.optim.Optimizer) -> None:
    """Now and then, zero the moments that are too small to move a weight.

    Those of a dead unit would decay to subnormal numbers and stay there, which makes Intel's CPUs far slower.
    """
    step = next((state.get("step") for state in optimizer.state.values()), None)
    if not th.is_tensor(step) or not step.is_cpu or int(step) % _STEPS_BETWEEN_FLUSHES:
        return
    for state in optimizer.state.values():
        for moment in state.values():
            if th.is_tensor(moment) and moment.is_cpu and moment.dtype == th.float32:
                moment.masked_fill_(moment.abs() < _VANISHING, 0)
