"""Whole passes through a network, and the whole update. Several threads may run one together, as in tasks.py.

A network is its `layers`, and its `convs` with a `background` image, or None for both. Numba compiles no convolution
for a network without one.
"""

import numpy as np

from sb3_ndqn.native.kernels.adam import adam_step, begin_step, clipping_scale
from sb3_ndqn.native.kernels.compiling import entry_point, kernel
from sb3_ndqn.native.kernels.linear import BAND, begin_backward, input_gradient, linear_forward, weight_gradient
from sb3_ndqn.native.kernels.norm import norm_backward, norm_forward
from sb3_ndqn.native.kernels.rows import Floats, clear, copy_floats, padded, relu_gradient
from sb3_ndqn.native.kernels.simd import floats
from sb3_ndqn.native.kernels.tasks import claim, task
from sb3_ndqn.native.kernels.torso import begin_torso, finish_torso, torso_backward, torso_forward
from sb3_ndqn.native.kernels.values import dueling_backward, dueling_forward, loss_gradient
from sb3_ndqn.native.records import LINEAR, NORM, TILE, AdamSettings, FusedBatch, FusedRule, Member

Table = np.ndarray
Rows = np.ndarray
Image = np.ndarray


@entry_point
def forward(
    member: Member, layers: Table, convs: Table | None, background: Image, obs: Rows, scratches: Floats
) -> None:
    """Fill each layer's outputs, from row 1 on, for the observations."""
    if convs is not None:
        while claim(member, 1):
            begin_torso(convs, background, obs)
    _forward(member, layers, convs, background, obs, obs[:0], scratches[member[1]])


@entry_point
def backward(
    member: Member, layers: Table, convs: Table | None, background: Image, obs: Rows, scratches: Floats
) -> None:
    """Set the gradients of all weights from that of the last outputs, after a `forward` of the same observations."""
    _layers_backward(member, layers, 1 + len(obs), scratches[member[1]])
    if convs is not None:
        torso_backward(member, convs, background, obs)
    _weight_gradients(member, layers, convs, background, obs, scratches[member[1]])


@entry_point
def step(member: Member, pieces: Table, adam: AdamSettings, max_norm: float) -> None:
    """Clip the gradients, and take a step of Adam."""
    while claim(member, len(pieces)):
        begin_step(pieces[task(member)])
    while claim(member, len(pieces)):
        adam_step(pieces[task(member)], adam, clipping_scale(pieces, max_norm))


@entry_point
def fused_updates(
    member: Member,
    layers: Table,
    convs: Table | None,
    target_layers: Table,
    target_convs: Table | None,
    background: Image,
    batch: FusedBatch,
    rule: FusedRule,
    size: int,
    pieces: Table,
    adam: AdamSettings,
    scratches: Floats,
) -> None:
    """Take a whole gradient step, its loss included, for each `size` rows of the batch."""
    scratch = scratches[member[1]]
    for start in range(0, len(batch.actions), size):
        obs, next_obs = batch.obs[start : start + size], batch.next_obs[start : start + size]
        for_munchausen = obs if rule.tau else obs[:0]
        for_double = next_obs if rule.double else next_obs[:0]
        if convs is not None and target_convs is not None:
            while claim(member, 2):
                begin_torso(target_convs if task(member) else convs, background, obs)
        _forward(member, target_layers, target_convs, background, next_obs, for_munchausen, scratch)
        _forward(member, layers, convs, background, obs, for_double, scratch)
        while claim(member, 1):
            loss_gradient(layers[-1], target_layers[-1], batch, rule, start, size)
        backward(member, layers, convs, background, obs, scratches)
        step(member, pieces, adam, rule.max_norm)


@kernel
def _forward(
    member: Member, layers: Table, convs: Table | None, background: Image, obs: Rows, more_obs: Rows, scratch: Floats
) -> None:
    count = len(obs) + len(more_obs)
    if convs is not None:
        torso_forward(member, convs, background, obs, more_obs)
    if convs is None:
        while claim(member, 1):
            for row in range(count):
                values = obs[row] if row < len(obs) else more_obs[row - len(obs)]
                copy_floats(values, 0, len(values), floats(layers[0].x), (1 + row) * padded(layers[0].inputs))
    for layer in layers:
        while claim(member, _count(layer.outputs, TILE) if layer.kind == LINEAR else 1):
            if layer.kind == LINEAR:
                linear_forward(layer, 1 + count, task(member) * TILE, scratch)
            elif layer.kind == NORM:
                norm_forward(layer, 1 + count)
            else:
                dueling_forward(layer, 1 + count)


@kernel
def _layers_backward(member: Member, layers: Table, end: int, scratch: Floats) -> None:
    """Go back through the dense layers. Nothing depends on their weights' gradients, so those are left for later."""
    while claim(member, len(layers)):
        layer = layers[task(member)]
        clear(floats(layer.dx), 0, min(end * padded(layer.inputs), len(floats(layer.dx))))
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        while claim(member, 1):
            if layer.has_relu:
                relu_gradient(floats(layer.y), floats(layer.dy), end * padded(layer.outputs))
            if layer.kind == LINEAR:
                begin_backward(layer, end)
            elif layer.kind == NORM:
                norm_backward(layer, end)
            else:
                dueling_backward(layer, end)
        if layer.kind == LINEAR and len(floats(layer.dx)):
            while claim(member, _count(layer.inputs, BAND)):
                input_gradient(layer, end, task(member) * BAND, scratch)


@kernel
def _weight_gradients(
    member: Member, layers: Table, convs: Table | None, background: Image, obs: Rows, scratch: Floats
) -> None:
    """Set the weights' gradients in one loop, so that short linear tasks run beside the torso's long one."""
    torsos, bands = 0 if convs is None else 1, 0
    for layer in layers:
        bands += _count(layer.inputs, BAND)
    while claim(member, torsos + bands):
        index = task(member) - torsos
        if convs is not None and index < 0:
            finish_torso(convs, background, obs)
        for layer in layers:
            if layer.kind == LINEAR and 0 <= index < _count(layer.inputs, BAND):
                weight_gradient(layer, 1 + len(obs), index * BAND, scratch)
            index -= _count(layer.inputs, BAND)


@kernel
def _count(items: int, per_task: int) -> int:
    return (items + per_task - 1) // per_task
