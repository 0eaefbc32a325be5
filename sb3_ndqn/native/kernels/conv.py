"""Convolutions with ReLU, computed only where an image differs from a background.

Row 0 takes the background through the layers in full. Each other row holds its difference from row 0, which is 0 at
most sites. A convolution is linear, so it maps differences to differences. Going back, what a row shares with the
background is summed into row 0 and sent through it once. The results are the dense ones, whatever the background is.
"""

import numpy as np

from sb3_ndqn.native.kernels.compiling import inlined, kernel
from sb3_ndqn.native.kernels.rows import clear, combine, nonzero_bits, padded, project, spread, transpose
from sb3_ndqn.native.kernels.simd import floats, integers, load, splat, store, where_positive, zeros
from sb3_ndqn.native.records import LANES, TILE

_MARK = 1e-20  # keeps the difference of an active unit from being exactly 0, which would deny it its gradient


@kernel
def packed_pitch(conv: np.record) -> int:
    """Packed weights have a row of outputs for each input channel and tap."""
    return padded(conv.out_channels) + LANES


@kernel
def pack(conv: np.record) -> None:
    size = conv.in_channels * conv.taps
    transpose(floats(conv.weight), 0, size, conv.out_channels, size, floats(conv.packed), 0, packed_pitch(conv))


@kernel
def unpack_gradients(conv: np.record) -> None:
    """Copy the gradients to torch's layout, once all rows have gone back. Only the background's row has a bias."""
    size, dy, d_bias = conv.in_channels * conv.taps, floats(conv.dy), floats(conv.d_bias)
    transpose(floats(conv.d_packed), 0, packed_pitch(conv), size, conv.out_channels, floats(conv.d_weight), 0, size)
    for channel in range(conv.out_channels):
        summed = np.float32(0)
        for site in range(conv.out_sites):
            summed += dy[site * padded(conv.out_channels) + channel]
        d_bias[channel] = summed


@inlined
def sites_of(conv: np.record, row: int) -> np.ndarray:
    sites, at = integers(conv.sites), row * (conv.out_sites + 1)
    return sites[at + 1 : at + 1 + sites[at]]


@kernel
def begin_row(conv: np.record, row: int) -> None:
    """Clear what the row's last use left."""
    width = padded(conv.out_channels)
    for site in sites_of(conv, row):
        clear(floats(conv.y), (row * conv.out_sites + site) * width, width)


@inlined
def touched_by(conv: np.record, row: int) -> np.ndarray:
    """A flag for each output site that the row has added to."""
    return integers(conv.touched)[row * conv.out_sites : (row + 1) * conv.out_sites]


@kernel
def conv_forward(before: np.record, conv: np.record, row: int) -> None:
    """Add up the row's sums from the outputs of the convolution `before`."""
    x, y, packed, fan = floats(before.y), floats(conv.y), floats(conv.packed), integers(conv.fan)
    width, pitch, touched = padded(conv.out_channels), packed_pitch(conv), touched_by(conv, row)
    for site in sites_of(before, row):
        start = site * conv.fan_pitch
        for channel in range(0, conv.in_channels, TILE):
            at = (row * conv.in_sites + site) * padded(conv.in_channels) + channel
            bits = nonzero_bits(x, at, min(TILE, conv.in_channels - channel))
            for link in range(start + 1, start + 1 + 2 * fan[start] * (bits != 0), 2):
                out_site, tap = fan[np.uint64(link)], fan[np.uint64(link + 1)]
                to, first = (row * conv.out_sites + out_site) * width, (channel * conv.taps + tap) * pitch
                combine(y, to, x, at, bits, packed, first, conv.taps * pitch, width)
                touched[np.uint64(out_site)] = 1


@kernel
def conv_backward(before: np.record, conv: np.record, row: int, to_weights: bool) -> None:
    """Add the row's share to the weights' gradient, or else set the gradient of the outputs of `before`."""
    x, dx, dy, fan = floats(before.y), floats(before.dy), floats(conv.dy), integers(conv.fan)
    packed, d_packed = floats(conv.packed), floats(conv.d_packed)
    width, pitch = padded(conv.out_channels), packed_pitch(conv)
    for site in sites_of(before, row):
        start = site * conv.fan_pitch
        for channel in range(0, conv.in_channels, TILE):
            at = (row * conv.in_sites + site) * padded(conv.in_channels) + channel
            count = min(TILE, conv.in_channels - channel)
            bits = nonzero_bits(x, at, count)
            if not to_weights:
                clear(dx, at, padded(count))
            for link in range(start + 1, start + 1 + 2 * fan[start] * (bits != 0), 2):
                out_site, tap = fan[np.uint64(link)], fan[np.uint64(link + 1)]
                to, first = (row * conv.out_sites + out_site) * width, (channel * conv.taps + tap) * pitch
                if to_weights:
                    spread(dy, to, x, at, bits, d_packed, first, conv.taps * pitch, width)
                else:
                    project(dy, to, dx, at, bits, packed, first, conv.taps * pitch, width)


@kernel
def relu_forward(conv: np.record, row: int) -> None:
    """Turn the row's sums into outputs, and list the sites that were touched."""
    y, background, bias, touched = floats(conv.y), floats(conv.background), floats(conv.bias), touched_by(conv, row)
    sites, width, count = integers(conv.sites)[row * (conv.out_sites + 1) :], padded(conv.out_channels), 0
    for site in range(conv.out_sites):
        sites[count + 1] = site
        count += touched[site] | (row == 0)
        touched[site] = 0
    sites[0] = count
    if row == 0:
        for at in range(0, conv.out_sites * width, width):
            for channel in range(conv.out_channels):
                y[np.uint64(at + channel)] += bias[channel]
    for site in sites_of(conv, row):
        for at in range(site * width, (site + 1) * width, LANES):
            own = row * conv.out_sites * width + at
            sums = load(y, own, zeros(LANES))
            if row == 0:
                store(background, at, sums)
                store(y, at, where_positive(sums, sums))
            else:
                sums = sums + load(background, at, sums)
                active, shared = where_positive(sums, sums), load(y, at, sums)
                change = active - shared
                store(y, own, change + where_positive(active + shared, splat(_MARK, sums)))


@kernel
def relu_backward(conv: np.record, row: int) -> None:
    """Turn the gradient of a later row's outputs into that of its sums, and add the background's share to row 0."""
    y, dy, width = floats(conv.y), floats(conv.dy), padded(conv.out_channels)
    for site in sites_of(conv, row):
        for at in range(site * width, (site + 1) * width, LANES):
            own, shared = row * conv.out_sites * width + at, load(y, at, zeros(LANES))
            gradient = load(dy, own, shared)
            passed = where_positive(load(y, own, shared) + shared, gradient)
            store(dy, own, passed)
            store(dy, at, load(dy, at, shared) + (passed - where_positive(shared, gradient)))


@kernel
def flatten_forward(conv: np.record, row: int) -> None:
    y, flat = floats(conv.y), floats(conv.flat)
    clear(flat, row * conv.flat_pitch, conv.flat_pitch)
    for site in sites_of(conv, row):
        at = (row * conv.out_sites + site) * padded(conv.out_channels)
        to = row * conv.flat_pitch + site * conv.site_step
        for channel in range(conv.out_channels):
            flat[np.uint64(to + channel * conv.channel_step)] = y[np.uint64(at + channel)]


@kernel
def flatten_backward(conv: np.record, row: int) -> None:
    """Copy the flat gradient to the row's sites. An output of 0 gets none, which applies the background's ReLU."""
    y, dy, d_flat = floats(conv.y), floats(conv.dy), floats(conv.d_flat)
    for site in sites_of(conv, row):
        at = (row * conv.out_sites + site) * padded(conv.out_channels)
        to = row * conv.flat_pitch + site * conv.site_step
        for channel in range(conv.out_channels):
            own = np.uint64(at + channel)
            gradient = d_flat[np.uint64(to + channel * conv.channel_step)]
            dy[own] = gradient if y[own] != 0 else np.float32(0)
