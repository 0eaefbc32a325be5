"""Trying a user's torso, head and losses on a blank batch, so that a wrong shape is named before training."""

from collections.abc import Callable
from typing import Any

import torch as th
from gymnasium.spaces import flatdim
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor

from sb3_ndqn.config.extensions import require_callable
from sb3_ndqn.learning.objective import Objective
from sb3_ndqn.learning.targets import pick
from sb3_ndqn.networks.heads import HEADS, Head, Target
from sb3_ndqn.networks.inputs import blank_batch
from sb3_ndqn.networks.losses import TDLoss
from sb3_ndqn.spaces.images import shrunk_space
from sb3_ndqn.transition import Sample


def probe_objective(objective: Objective, policy: DQNPolicy, downscale: int, masked: bool) -> None:
    space, device = shrunk_space(policy.observation_space, downscale), policy.device
    actions = flatdim(policy.action_space)
    rows = next(count for count in (3, 4, 5) if count not in (actions, objective.head.size))  # so no axis passes for B
    with th.random.fork_rng(devices=[]), th.enable_grad():
        if not isinstance(function := objective.td_loss.kind, str):
            values, form = th.ones(rows, device=device, requires_grad=True), "f(values, targets)"
            require_callable("loss", function, form, values, values)
            _require_losses(f"loss, {form},", lambda: function(values, th.zeros_like(values)), rows)
        if type(objective.head) not in HEADS.values():
            _probe_head(objective.head, objective.td_loss, rows, actions, device)
        if (extra_loss := objective.extra_loss) is not None:
            q_values, form = th.ones(rows, actions, device=device, requires_grad=True), "f(batch, q_values)"
            obs, column = blank_batch(space, rows, device), th.zeros(rows, 1, device=device)
            illegal = th.zeros_like(q_values, dtype=th.bool) if masked else None
            taken = column.long().expand(rows, *policy.action_space.shape or (1,))
            sample = Sample(obs, taken, obs, column, column, column + 1, column + 1, illegal, illegal)
            require_callable("extra_loss", extra_loss, form, sample, q_values)
            _require_losses(f"extra_loss, {form},", lambda: extra_loss(sample, q_values), rows, may_be_constant=True)


def _probe_head(head: Head, td_loss: TDLoss, rows: int, actions: int, device: th.device) -> None:
    atoms = head.size or getattr(head, "quantiles", None)
    outputs = th.ones(rows, *([atoms] if atoms else []), actions, device=device, requires_grad=True)
    q_values = _result("The q_values of head", lambda: head.q_values(outputs))
    _require_shape(f"The q_values of head, given outputs of shape {list(outputs.shape)},", q_values, [rows, actions])
    following = _result("The for_backup of head", lambda: head.for_backup(outputs.detach()))
    middle = list(getattr(following, "shape", ())[1:-1][:1])
    _require_shape("The for_backup of head", following, [rows, *middle, actions])
    first, zeros = th.zeros(rows, 1, dtype=th.long, device=device), th.zeros(rows, device=device)
    arguments = pick(outputs, first), Target(zeros, zeros + 1, pick(following, first)), td_loss
    require_callable("The loss of head", head.loss, "loss(taken, target, td_loss)", *arguments)
    pair = _result("The loss of head", lambda: head.loss(*arguments))
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise ValueError(f"The loss of head must return two tensors: the losses and the TD errors. Got {_shown(pair)}.")
    _require_losses("The loss of head, as its losses,", lambda: pair[0], rows)
    _require_shape("The loss of head, as its TD errors,", pair[1], [rows])
    _require_shape("The priorities of head", _result("The priorities of head", lambda: head.priorities(*pair)), [rows])


def _require_losses(what: str, call: Callable[[], Tensor], rows: int, may_be_constant: bool = False) -> None:
    losses = _result(what, call)
    _require_shape(what, losses, [rows])
    if not (losses.requires_grad or may_be_constant):
        raise ValueError(f"{what} must return losses that have a gradient. Compute them in torch, without detaching.")


def _require_shape(what: str, found: object, shape: list[int]) -> None:
    if not isinstance(found, Tensor) or list(found.shape) != shape:
        advice = " Leave out the mean over the batch." * (getattr(found, "ndim", None) == 0)
        raise ValueError(
            f"{what} must return a tensor of shape {shape} for a batch of {shape[0]}. Got {_shown(found)}.{advice}"
        )


def _result(what: str, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:
        raise ValueError(f"{what} failed on a blank batch, with {error!r}. See docs/extending.md.") from error


def _shown(value: object) -> str:
    return f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
