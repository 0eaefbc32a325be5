"""Whole passes through a network, and the whole update. Several threads may run one together, as in tasks.py.

A network is its `layers`, and its `convs` with a `background` image, or None for both. Numba compiles no convolution
for a network without one.
"""

import numpy as np

from sb3_ndqn.native.kernels.adam import adam_step, begin_step, clipping_scale
from sb3_ndqn.native.kernels.calls import call_pass
from sb3_ndqn.native.kernels.compiling import entry_point, kernel
from sb3_ndqn.native.kernels.linear import BAND, begin_backward, input_gradient, linear_forward, weight_gradient
from sb3_ndqn.native.kernels.rows import Floats, clear, copy_floats, padded, relu, relu_gradient
from sb3_ndqn.native.kernels.simd import floats
from sb3_ndqn.native.kernels.tasks import alone, claim, few_tasks, is_pair, task
from sb3_ndqn.native.kernels.torso import begin_torso, finish_torso, torso_backward, torso_forward
from sb3_ndqn.native.kernels.values import loss_gradient
from sb3_ndqn.native.records import TILE, AdamSettings, FusedBatch, FusedRule, Member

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
    _layers_backward(member, layers, len(obs), scratches[member[1]])
    if convs is not None:
        torso_backward(member, convs, background, obs)
    _weight_gradients(member, layers, convs, background, obs, scratches[member[1]])
    finishes = False
    for layer in layers:
        finishes |= layer.finish != 0
    while finishes and claim(member, len(layers)):
        layer = layers[task(member)]
        if layer.finish:  # what follows from a linear layer's gradient
            call_pass(layer.finish, (layer, 1))


@entry_point
def set_loss_gradient(layers: Table, target_layers: Table, batch: FusedBatch, rule: FusedRule) -> None:
    """Do the part of `fused_updates` that lies between `forward` and `backward`."""
    loss_gradient(layers[-1], target_layers[-1], batch, rule, 0, len(batch.actions))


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
        for_double = next_obs if rule.double and not rule.has_chosen else next_obs[:0]
        if convs is not None and target_convs is not None:
            while claim(member, 2):
                begin_torso(target_convs if task(member) else convs, background, obs)
        if convs is None and is_pair(member) and len(for_munchausen) == len(for_double):
            while claim(member, 2):  # a network each, so that no activations pass between the cores
                if task(member):
                    _forward(alone(member), target_layers, target_convs, background, next_obs, for_munchausen, scratch)
                else:
                    _forward(alone(member), layers, convs, background, obs, for_double, scratch)
        else:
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
        end = _end(layer, count)
        if not layer.is_linear:
            while claim(member, 1):
                call_pass(layer.forward, (layer, end))
                if layer.has_relu:
                    relu(floats(layer.y), padded(layer.outputs), end * padded(layer.outputs))
        elif len(floats(layer.y)):
            share = TILE * _count(_count(layer.outputs, TILE), few_tasks(member))  # as each task reads all inputs
            while claim(member, _count(layer.outputs, share)):
                begin = task(member) * share
                linear_forward(layer, end, begin, min(begin + share, layer.outputs), scratch)


@kernel
def _layers_backward(member: Member, layers: Table, count: int, scratch: Floats) -> None:
    """Go back through the dense layers. Nothing depends on their weights' gradients, so those are left for later."""
    while claim(member, 1):
        clear(floats(layers[0].dx), 0, min((1 + count) * padded(layers[0].inputs), len(floats(layers[0].dx))))
        for layer in layers:
            if layer.dy[0] != layers[-1].dy[0] and len(floats(layer.dy)):
                clear(floats(layer.dy), 0, _end(layer, count) * padded(layer.outputs))
    for index in range(len(layers) - 1, -1, -1):
        layer, end = layers[index], _end(layers[index], count)
        while claim(member, 1):
            if layer.has_relu and len(floats(layer.dy)):
                relu_gradient(floats(layer.y), floats(layer.dy), end * padded(layer.outputs))
            if layer.is_linear:
                begin_backward(layer, end)
            elif layer.backward:
                call_pass(layer.backward, (layer, end))
        if layer.is_linear and len(floats(layer.dx)):
            while claim(member, _count(layer.inputs, BAND)):
                input_gradient(layer, end, task(member) * BAND, scratch)


@kernel
def _weight_gradients(
    member: Member, layers: Table, convs: Table | None, background: Image, obs: Rows, scratch: Floats
) -> None:
    """Set the weights' gradients in one loop, so that short linear tasks run beside the torso's long one."""
    torsos, bands = 0 if convs is None else 1, 0
    for layer in layers:
        bands += layer.is_linear * _count(layer.inputs, BAND)
    while claim(member, torsos + bands):
        index = task(member) - torsos
        if convs is not None and index < 0:
            finish_torso(convs, background, obs)
        for layer in layers:
            if layer.is_linear and 0 <= index < _count(layer.inputs, BAND):
                weight_gradient(layer, _end(layer, len(obs)), index * BAND, scratch)
            index -= layer.is_linear * _count(layer.inputs, BAND)


@kernel
def _end(layer: np.record, observations: int) -> int:
    return 1 + observations * layer.repeats


@kernel
def _count(items: int, per_task: int) -> int:
    return (items + per_task - 1) // per_task
