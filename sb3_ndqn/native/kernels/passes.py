"""Whole passes through a network, and the whole update.

A network is its `layers`, and its `convs` with a `background` image, or None for both. Numba compiles no convolution
for a network without one.
"""

import numpy as np

from sb3_ndqn.native.kernels import conv as convolution
from sb3_ndqn.native.kernels.adam import adam_step, begin_step
from sb3_ndqn.native.kernels.compiling import entry_point, kernel
from sb3_ndqn.native.kernels.linear import bias_gradient, input_gradient, linear_forward, weight_gradient
from sb3_ndqn.native.kernels.norm import norm_backward, norm_forward
from sb3_ndqn.native.kernels.pixels import convolve_pixels
from sb3_ndqn.native.kernels.rows import clear, padded
from sb3_ndqn.native.kernels.simd import floats, load, store, where_positive, zeros
from sb3_ndqn.native.kernels.values import best_action, dueling_backward, dueling_forward, td_loss
from sb3_ndqn.native.records import LANES, LINEAR, NORM, AdamSettings, Batch, Rule

Table = np.ndarray


@kernel
def torso_forward(convs: Table, background: np.ndarray, obs: np.ndarray, more_obs: np.ndarray) -> None:
    for conv in convs:
        convolution.pack(conv)
    for row in range(1 + len(obs) + len(more_obs)):
        for depth in range(len(convs)):
            convolution.begin_row(convs[depth], row)
            if depth > 0:
                convolution.conv_forward(convs[depth - 1], convs[depth], row)
            else:
                image = background if row == 0 else obs[row - 1] if row <= len(obs) else more_obs[row - 1 - len(obs)]
                convolve_pixels(convs[0], image, background, row, np.bool_(False))
            convolution.relu_forward(convs[depth], row)
        convolution.flatten_forward(convs[-1], row)


@entry_point
def torso_backward(convs: Table, background: np.ndarray, obs: np.ndarray) -> None:
    """A layer at a time, with the background's row last, as the others add to it."""
    for row in range(1 + len(obs)):
        convolution.flatten_backward(convs[-1], row)
    for depth in range(len(convs) - 1, -1, -1):
        conv = convs[depth]
        clear(floats(conv.d_packed), 0, len(floats(conv.d_packed)))
        for row in range(len(obs), -1, -1):
            if row > 0:
                convolution.relu_backward(conv, row)
            if depth > 0:
                convolution.conv_backward(convs[depth - 1], conv, row)
            else:
                convolve_pixels(conv, obs[row - 1] if row > 0 else background, background, row, np.bool_(True))
        convolution.unpack_gradients(conv)


@kernel
def layers_forward(layers: Table, end: int) -> None:
    for layer in layers:
        if layer.kind == LINEAR:
            linear_forward(layer, 1 - layer.relative, end)
        elif layer.kind == NORM:
            norm_forward(layer, 1, end)
        else:
            dueling_forward(layer, end)


@kernel
def layers_backward(layers: Table, end: int) -> None:
    """All but the gradients of the linear layers' weights, on which nothing else depends."""
    for layer in layers:
        if len(floats(layer.dx)):
            clear(floats(layer.dx), 0, end * padded(layer.inputs))
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        if layer.has_relu:
            y, dy = floats(layer.y), floats(layer.dy)
            for at in range(0, end * padded(layer.outputs), LANES):
                store(dy, at, where_positive(load(y, at, zeros(LANES)), load(dy, at, zeros(LANES))))
        if layer.kind == LINEAR:
            bias_gradient(layer, end)
            if len(floats(layer.dx)):
                input_gradient(layer, 1 - layer.relative, end)
        elif layer.kind == NORM:
            norm_backward(layer, end)
        else:
            dueling_backward(layer, end)


@entry_point
def forward(layers: Table, convs: Table | None, background: np.ndarray, obs: np.ndarray, more_obs: np.ndarray) -> None:
    """The last layer's rows from 1 on get the Q-values of `obs`, and then those of `more_obs`."""
    if convs is not None:
        torso_forward(convs, background, obs, more_obs)
    else:
        x, pitch = floats(layers[0].x), padded(layers[0].inputs)
        for row in range(len(obs) + len(more_obs)):
            values = obs[row] if row < len(obs) else more_obs[row - len(obs)]
            for k in range(len(values)):
                x[(1 + row) * pitch + k] = values[k]
    layers_forward(layers, 1 + len(obs) + len(more_obs))


@kernel
def loss_gradient(online: np.record, target: np.record, batch: Batch, rule: Rule, start: int, size: int) -> None:
    """From the last layers' Q-values for `size` rows of the batch, to the gradient of their mean loss."""
    q_values, d_q, target_q = floats(online.y), floats(online.dy), floats(target.y)
    actions, pitch = online.outputs, padded(online.outputs)
    clear(d_q, 0, (1 + size) * pitch)
    for row in range(start, start + size):
        at = (1 + row - start) * pitch
        chooser, chooser_at = (q_values, at + size * pitch) if rule.double else (target_q, at)
        backup = target_q[at + best_action(chooser, chooser_at, actions, batch.next_illegal, row)]
        error = q_values[at + batch.actions[row]] - (batch.rewards[row] + batch.discounts[row] * backup)
        loss, slope = td_loss(float(error), rule.huber_delta)
        weight = (batch.weights[row] if len(batch.weights) else 1) / size
        d_q[at + batch.actions[row]], batch.priorities[row] = slope * weight, abs(error)
        batch.totals[0] += loss * weight
        batch.totals[1] += q_values[at + best_action(q_values, at, actions, batch.next_illegal[:0], row)] / size
        batch.totals[2] += abs(error) / size


@entry_point
def backward(layers: Table, target_layers: Table, batch: Batch, rule: Rule, start: int, size: int) -> None:
    """It follows both networks' forward passes on these rows. `weight_gradients` and `torso_backward` follow it."""
    loss_gradient(layers[-1], target_layers[-1], batch, rule, start, size)
    layers_backward(layers, 1 + size)


@entry_point
def weight_gradients(layers: Table, size: int) -> None:
    for layer in layers:
        if layer.kind == LINEAR:
            weight_gradient(layer, 1 - layer.relative, 1 + size)


@entry_point
def update(
    layers: Table,
    convs: Table | None,
    target_layers: Table,
    target_convs: Table | None,
    background: np.ndarray,
    batch: Batch,
    rule: Rule,
    size: int,
    parameters: Table,
    adam: AdamSettings,
) -> None:
    """A gradient step for each `size` rows of the batch."""
    for start in range(0, len(batch.actions), size):
        obs, next_obs = batch.obs[start : start + size], batch.next_obs[start : start + size]
        forward(target_layers, target_convs, background, next_obs, next_obs[:0])
        forward(layers, convs, background, obs, next_obs if rule.double else next_obs[:0])
        backward(layers, target_layers, batch, rule, start, size)
        weight_gradients(layers, size)
        if convs is not None:
            torso_backward(convs, background, obs)
        begin_step(parameters, rule.max_norm)
        adam_step(parameters, adam, 0, 1)
