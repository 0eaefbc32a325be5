"""Convolutions with ReLU, computed only where an image differs from a background.

Row 0 takes the background through the layers in full. Each other row holds its difference from row 0, which is 0 at
most sites. A convolution is linear, so it maps differences to differences. Going back, what a row shares with the
background is summed into row 0 and sent through it once. The results are the dense ones, whatever the background is.

The rows of a batch are split into PARTS. Each `part` has its own gradients and scratch memory. Going forward, a thread
takes the part of its rank for all its rows, so that the scratch memory stays in its cache.
"""

import numpy as np

from sb3_ndqn.native.kernels.compiling import inlined, kernel
from sb3_ndqn.native.kernels.products import multiply
from sb3_ndqn.native.kernels.rows import Floats, clear, copy_floats, padded, relu_gradient, transpose
from sb3_ndqn.native.kernels.simd import (
    floats,
    integers,
    load,
    nonzero_lanes,
    splat,
    store,
    where_positive,
    zeros,
)
from sb3_ndqn.native.records import CHUNK, LANES, PARTS

_MARK = 1e-20  # keeps the difference of an active unit from being exactly 0, which would deny it its gradient


@inlined
def part_of(numbers: np.ndarray, part: int) -> np.ndarray:
    size = len(numbers) // PARTS
    return numbers[part * size : (part + 1) * size]


@inlined
def sites_of(conv: np.record, row: int) -> np.ndarray:
    sites, at = integers(conv.sites), row * (conv.out_sites + 1)
    return sites[at + 1 : at + 1 + sites[at]]


@kernel
def pack(conv: np.record) -> None:
    """Copy the weights from [out, in, tap] to [tap, in, out], and for the inputs' gradient to [tap, out, in]."""
    weight, packed, reverse = floats(conv.weight), floats(conv.packed), floats(conv.reverse)
    inputs, outputs, taps, width = conv.in_channels, conv.out_channels, conv.taps, padded(conv.out_channels)
    for channel in range(inputs):
        transpose(weight, channel * taps, inputs * taps, outputs, taps, packed, channel * width, conv.tap_size)
    for tap in range(taps if len(reverse) else 0):
        to = tap * outputs * padded(inputs)
        transpose(packed, tap * conv.tap_size, width, inputs, outputs, reverse, to, padded(inputs))


@kernel
def unpack_gradients(conv: np.record, parts: int) -> None:
    """Add up the parts' gradients in torch's layout, once all rows have gone back. Only row 0 has a bias."""
    d_packed, d_weight, dy, d_bias = floats(conv.d_packed), floats(conv.d_weight), floats(conv.dy), floats(conv.d_bias)
    inputs, outputs, taps, width = conv.in_channels, conv.out_channels, conv.taps, padded(conv.out_channels)
    _add_parts(d_packed, d_packed, 1, parts)
    for channel in range(inputs):
        transpose(d_packed, channel * width, conv.tap_size, taps, outputs, d_weight, channel * taps, inputs * taps)
    for lane in range(0, width, LANES):
        sums = zeros(LANES)
        for site in range(conv.out_sites):
            sums = sums + load(dy, site * width + lane, sums)
        store(d_packed, lane, sums)
    for channel in range(outputs):
        d_bias[channel] = d_packed[channel]


@kernel
def _add_parts(sums: Floats, numbers: Floats, first: int, end: int) -> None:
    size = len(numbers) // PARTS
    for part in range(first, end):
        for at in range(0, size, LANES):
            store(sums, at, load(sums, at, zeros(LANES)) + load(numbers, part * size + at, zeros(LANES)))


@kernel
def clear_sites(conv: np.record, numbers: Floats, row: int) -> None:
    """Clear y or dy at the row's sites."""
    width, sites = padded(conv.out_channels), sites_of(conv, row)
    start = row * conv.out_sites * width
    for lane in range(start, start + width, LANES):
        for site in sites:
            store(numbers, site * width + lane, zeros(LANES))


@kernel
def _list_links(before: np.record, conv: np.record, links: np.ndarray, first: int, end: int, flag: bool) -> None:
    """For each tap, list the places of the sites that it joins, counted from the row `first`. Also `flag` its outputs.

    `links` starts with the end of each tap's list of inputs. Each such list is followed by one of outputs.
    """
    fan, touched, room = integers(conv.fan), integers(conv.touched), CHUNK * conv.out_sites
    in_width, width, fan_pitch, out_sites = (
        padded(conv.in_channels),
        padded(conv.out_channels),
        conv.fan_pitch,
        conv.out_sites,
    )
    for tap in range(conv.taps):
        links[tap] = conv.taps + 2 * tap * room
    for row in range(first, end):
        inputs, outputs = (row - first) * conv.in_sites, (row - first) * out_sites
        for site in sites_of(before, row):
            link = site * fan_pitch
            while fan[np.uint64(link)] >= 0:
                out_site, slot = fan[np.uint64(link)], np.uint64(fan[np.uint64(link + 1)])
                at = links[slot]
                links[slot] = at + 1
                links[np.uint64(at)] = (inputs + site) * in_width
                links[np.uint64(at + room)] = (outputs + out_site) * width
                touched[np.uint64(row * out_sites + out_site)] = flag
                link += 2


@inlined
def _linked(conv: np.record, links: np.ndarray, tap: int, side: int) -> np.ndarray:
    """Return the places of a tap's inputs, or on side 1 of its outputs."""
    room = CHUNK * conv.out_sites
    return links[conv.taps + (2 * tap + side) * room : links[tap] + side * room]


@kernel
def _list_channels(conv: np.record, numbers: Floats, first: int, end: int, pitch: int, lists: np.ndarray) -> int:
    """List the channels of y or dy that are other than 0 somewhere in these rows, and return their number.

    Then `lists` has two rows: the channels, and each times the `pitch`.
    """
    width, count = padded(conv.out_channels), 0
    for lane in range(0, width, LANES):
        bits = 0
        for row in range(first, end):
            for site in sites_of(conv, row):
                bits |= nonzero_lanes(load(numbers, (row * conv.out_sites + site) * width + lane, zeros(LANES)))
            if bits == (1 << LANES) - 1:
                break
        for channel in range(lane, min(lane + LANES, conv.out_channels)):
            lists[np.uint64(count)], lists[np.uint64(width + count)] = channel, channel * pitch
            count += bits >> (channel - lane) & 1
    return count


@kernel
def conv_forward(before: np.record, conv: np.record, part: int, first: int, end: int) -> None:
    """Add up the `sums` of up to CHUNK rows from the outputs of the convolution `before`."""
    links, width = part_of(integers(conv.links), part), padded(conv.out_channels)
    _list_links(before, conv, links, first, end, True)
    x = floats(before.y)[first * conv.in_sites * padded(conv.in_channels) :]
    sums, lists = part_of(floats(conv.sums), part), part_of(integers(conv.live_inputs), part)
    live = _list_channels(before, floats(before.y), first, end, width, lists)
    channels, rows = lists[:live], lists[padded(conv.in_channels) :][:live]
    for tap in range(conv.taps):
        inputs, outputs = _linked(conv, links, tap, 0), _linked(conv, links, tap, 1)
        weights = floats(conv.packed)[tap * conv.tap_size :]
        multiply(sums, outputs, x, inputs, channels, weights, rows, width, True)


@kernel
def conv_backward(before: np.record, conv: np.record, part: int, first: int, end: int) -> None:
    """Add the share of up to CHUNK rows to the weights' gradient, and set that of the outputs of `before`."""
    links, in_width, width = part_of(integers(conv.links), part), padded(conv.in_channels), padded(conv.out_channels)
    _list_links(before, conv, links, first, end, False)
    for row in range(first, end):
        clear_sites(before, floats(before.dy), row)
    start = first * conv.in_sites * in_width
    x, dx, dy = floats(before.y)[start:], floats(before.dy)[start:], floats(conv.dy)[first * conv.out_sites * width :]
    ins, outs = part_of(integers(conv.live_inputs), part), part_of(integers(conv.live_outputs), part)
    live_ins = _list_channels(before, floats(before.y), first, end, width, ins)
    live_outs = _list_channels(conv, floats(conv.dy), first, end, in_width, outs)
    for tap in range(conv.taps):
        inputs, outputs = _linked(conv, links, tap, 0), _linked(conv, links, tap, 1)
        d_weights = part_of(floats(conv.d_packed), part)[tap * conv.tap_size :]
        multiply(d_weights, ins[in_width:][:live_ins], x, ins[:live_ins], inputs, dy, outputs, width, True)
        weights = floats(conv.reverse)[tap * conv.out_channels * in_width :]
        multiply(dx, inputs, dy, outputs, outs[:live_outs], weights, outs[width:][:live_outs], in_width, True)


@kernel
def relu_forward(conv: np.record, part: int, slot: int, row: int) -> None:
    """Turn the sums in one of the part's slots into the row's outputs, and clear them. List the sites touched."""
    y, background, bias, out_sites = floats(conv.y), floats(conv.background), floats(conv.bias), conv.out_sites
    touched = integers(conv.touched)[row * out_sites : (row + 1) * out_sites]
    sites, width, count = integers(conv.sites)[row * (out_sites + 1) :], padded(conv.out_channels), 0
    sums, zero = part_of(floats(conv.sums), part)[slot * out_sites * width :], zeros(LANES)
    for site in range(len(touched)):
        sites[np.uint64(count + 1)] = site
        count += touched[site] | (row == 0)
    sites[0] = count
    for site in range(len(touched)):
        touched[site] = 0
    if row == 0:
        copy_floats(bias, 0, conv.out_channels, background, 0)
        for at in range(out_sites * width - LANES, -1, -LANES):  # downward, as the first site holds the bias
            whole = load(sums, at, zero) + load(background, at % width, zero)
            store(background, at, whole)
            store(y, at, where_positive(whole, whole))
            store(sums, at, zero)
        return
    for lane in range(0, width, LANES):
        for site in sites[1 : 1 + count]:
            at = site * width + lane
            whole, shared = load(sums, at, zero) + load(background, at, zero), load(y, at, zero)
            active = where_positive(whole, whole)
            mark = where_positive(active + shared, splat(_MARK, zero))
            store(y, row * out_sites * width + at, active - shared + mark)
            store(sums, at, zero)


@kernel
def relu_backward(conv: np.record, part: int, row: int) -> None:
    """Turn the gradient of a later row's outputs into that of its sums, and note the background's share of it."""
    y, dy, d_shared = floats(conv.y), floats(conv.dy), part_of(floats(conv.d_shared), part)
    width, sites = padded(conv.out_channels), sites_of(conv, row)
    start = row * conv.out_sites * width
    for lane in range(0, width, LANES):
        for site in sites:
            at = site * width + lane
            shared, gradient = load(y, at, zeros(LANES)), load(dy, start + at, zeros(LANES))
            passed = where_positive(load(y, start + at, shared) + shared, gradient)
            store(dy, start + at, passed)
            store(d_shared, at, load(d_shared, at, shared) + (passed - where_positive(shared, gradient)))


@kernel
def background_relu_backward(conv: np.record, parts: int) -> None:
    """Do the same for row 0, and add the shares that the later rows noted."""
    relu_gradient(floats(conv.y), floats(conv.dy), len(floats(conv.background)))
    _add_parts(floats(conv.dy), floats(conv.d_shared), 0, parts)


@kernel
def flatten(conv: np.record, row: int, backward: bool) -> None:
    """Copy the row's outputs to `flat`, or its gradient from there. Without a `flat`, the next layer reads y itself."""
    if not len(floats(conv.flat)):
        return
    y, dy, flat, d_flat = floats(conv.y), floats(conv.dy), floats(conv.flat), floats(conv.d_flat)
    if not backward:
        clear(flat, row * conv.flat_pitch, conv.flat_pitch)
    for site in sites_of(conv, row):
        at = (row * conv.out_sites + site) * padded(conv.out_channels)
        to = row * conv.flat_pitch + site * conv.site_step
        for channel in range(conv.out_channels):
            if backward:
                dy[np.uint64(at + channel)] = d_flat[np.uint64(to + channel * conv.channel_step)]
            else:
                flat[np.uint64(to + channel * conv.channel_step)] = y[np.uint64(at + channel)]
