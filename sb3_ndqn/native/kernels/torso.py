"""Passes through all the convolutions of a network. A few rows at a time go the whole way, and so stay in the cache."""

import numpy as np

from sb3_ndqn.native.kernels import conv as convolution
from sb3_ndqn.native.kernels.compiling import kernel
from sb3_ndqn.native.kernels.conv import part_of
from sb3_ndqn.native.kernels.pixels import convolve_pixels
from sb3_ndqn.native.kernels.rows import clear
from sb3_ndqn.native.kernels.simd import floats
from sb3_ndqn.native.kernels.tasks import claim, task
from sb3_ndqn.native.records import CHUNK, PARTS, Member

Table = np.ndarray
Rows = np.ndarray
Image = np.ndarray


@kernel
def begin_torso(convs: Table, background: Image, obs: Rows) -> None:
    """Read the weights, and take the background through them."""
    for conv in convs:
        convolution.pack(conv)
    _forward(convs, background, obs, obs, 0, 0, 1)


@kernel
def torso_forward(member: Member, convs: Table, background: Image, obs: Rows, more_obs: Rows) -> None:
    """Fill the rows from 1 on, after `begin_torso`."""
    count = len(obs) + len(more_obs)
    while claim(member, min(PARTS, count)):
        start, end = _rows_of(task(member), min(PARTS, count), count)
        for first in range(start, end, CHUNK):
            _forward(convs, background, obs, more_obs, member[1], first, min(first + CHUNK, end))


@kernel
def torso_backward(member: Member, convs: Table, background: Image, obs: Rows) -> None:
    """Take the rows from 1 on back. The weights' gradients are whole only after `finish_torso`."""
    while claim(member, _backward_parts(obs)):
        part = task(member)
        for conv in convs:
            for sums in (part_of(floats(conv.d_packed), part), part_of(floats(conv.d_shared), part)):
                clear(sums, 0, len(sums))
        start, end = _rows_of(part, _backward_parts(obs), len(obs))
        for first in range(start, end, CHUNK):
            _backward(convs, background, obs, part, first, min(first + CHUNK, end))


@kernel
def finish_torso(convs: Table, background: Image, obs: Rows) -> None:
    """Take the background back, and set the weights' gradients."""
    _backward(convs, background, obs, 0, 0, 1)
    for conv in convs:
        convolution.unpack_gradients(conv, _backward_parts(obs))


@kernel
def _backward_parts(obs: Rows) -> int:
    """Each part has gradients of its own to clear and to add up, which only a whole chunk of rows is worth."""
    return min(PARTS, (len(obs) + CHUNK - 1) // CHUNK)


@kernel
def _rows_of(part: int, parts: int, count: int) -> tuple[int, int]:
    return 1 + part * count // parts, 1 + (part + 1) * count // parts


@kernel
def _forward(convs: Table, background: Image, obs: Rows, more_obs: Rows, part: int, first: int, end: int) -> None:
    for row in range(first, end):
        image = background if row == 0 else obs[row - 1] if row <= len(obs) else more_obs[row - 1 - len(obs)]
        convolution.clear_sites(convs[-1], floats(convs[-1].y), row)  # of the others, only the listed sites are read
        convolve_pixels(convs[0], image, background, part, row, False)
        convolution.relu_forward(convs[0], part, 0, row)
    for depth in range(1, len(convs)):
        convolution.conv_forward(convs[depth - 1], convs[depth], part, first, end)
        for row in range(first, end):
            convolution.relu_forward(convs[depth], part, row - first, row)
    for row in range(first, end):
        convolution.flatten(convs[-1], row, False)


@kernel
def _backward(convs: Table, background: Image, obs: Rows, part: int, first: int, end: int) -> None:
    for row in range(first, end):
        convolution.flatten(convs[-1], row, True)
    for depth in range(len(convs) - 1, -1, -1):
        for row in range(first, end):
            if row == 0:
                convolution.background_relu_backward(convs[depth], _backward_parts(obs))
            else:
                convolution.relu_backward(convs[depth], part, row)
        if depth > 0:
            convolution.conv_backward(convs[depth - 1], convs[depth], part, first, end)
    for row in range(first, end):
        convolve_pixels(convs[0], obs[row - 1] if row > 0 else background, background, part, row, True)
