"""The first convolution, which reads bytes. An image is flat, with one channel after another.

A board of floats comes as its bytes too, with a background of zeros, so that no other code is compiled for it.
"""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point, kernel
from sb3_ndqn.native.kernels.conv import part_of
from sb3_ndqn.native.kernels.products import Places, multiply
from sb3_ndqn.native.kernels.rows import Floats, copy_floats, padded
from sb3_ndqn.native.kernels.simd import (
    differing_bytes,
    floats,
    integers,
    load,
    lowest_bit,
    prefetch,
    splat_from,
    store,
    zeros,
)
from sb3_ndqn.native.records import LANES, PLANES

_VOTERS = 16
_DENSE_SHARE = 0.4  # of an image's sites. Beyond it, visiting them all in order is faster than picking them out.


@entry_point
def find_background(images: np.ndarray, background: np.ndarray, votes: np.ndarray) -> None:
    """Set each byte of `background` to the value that most of the first images have there, if there is one.

    `votes` is scratch of the same size.
    """
    for at in range(len(votes)):
        votes[at] = 0
    for row in range(min(len(images), _VOTERS)):  # Boyer and Moore's majority vote
        image = images[row]
        for at in range(len(image)):
            pixel, leader, lead = image[at], background[at], votes[at]
            leader = pixel if lead == 0 else leader
            background[at], votes[at] = leader, np.uint8(lead + (np.uint8(1) if pixel == leader else np.uint8(255)))


@kernel
def convolve_pixels(
    conv: np.record, image: np.ndarray, background: np.ndarray, part: int, row: int, backward: bool
) -> None:
    """Add the image to the part's sums, or going `backward`, to its gradient of the weights."""
    x, sites, width = part_of(floats(conv.pixels), part), part_of(integers(conv.links), part), padded(conv.out_channels)
    touched = integers(conv.touched)[row * conv.out_sites : (row + 1) * conv.out_sites]
    sums = floats(conv.dy)[row * conv.out_sites * width :] if backward else part_of(floats(conv.sums), part)
    weights = part_of(floats(conv.d_packed), part) if backward else floats(conv.packed)
    may_be_sparse = row > 0 and not conv.reads_floats and len(image) >= 64
    count = _list_differing(conv, image, background, sites) if may_be_sparse else conv.in_sites
    if count <= _DENSE_SHARE * conv.in_sites:
        for channel in range(0, conv.in_channels, PLANES):
            _read_differing(conv, image, background, sites[:count], channel, x)
            for lane in range(0, width, LANES):
                _visit(conv, sites[:count], x, sums[lane:], weights[channel * width + lane :], touched, backward)
        return
    _read_all(conv, image, background, row, x)
    corners, offsets = integers(conv.corners), integers(conv.offsets)
    if backward:
        multiply(weights, integers(conv.packed_rows), x, offsets, corners, sums, integers(conv.site_rows), width, True)
    else:
        multiply(sums, integers(conv.site_rows), x, corners, offsets, weights, integers(conv.packed_rows), width, True)
        for site in range(len(touched)):
            touched[site] = 1


@kernel
def _read_all(conv: np.record, image: np.ndarray, background: np.ndarray, row: int, x: Floats) -> None:
    """Write the row's inputs to `x`. If the convolution pads, write them again behind that, with zeros around."""
    centre, scale, channels, sites = floats(conv.centre), np.float32(conv.scale), conv.in_channels, conv.in_sites
    if conv.reads_floats:
        copy_floats(image.view(np.float32), 0, channels * sites, x, 0)
    elif row > 0:
        for at in range(len(image)):
            x[at] = (np.float32(image[at]) - np.float32(background[at])) * scale
    elif not len(centre):
        for at in range(len(image)):
            x[at] = np.float32(image[at]) * scale
    else:
        for channel in range(channels):
            for site in range(sites):
                place = np.uint64(channel * sites + site)
                x[place] = (np.float32(image[place]) - centre[np.uint64(site * channels + channel)]) * scale
    for at in range(conv.padded_size):
        x[np.uint64(channels * sites + at)] = 0
    lines = integers(conv.lines)
    width = channels * sites // len(lines)
    for line in range(len(lines) if conv.padded_size else 0):
        copy_floats(x, line * width, width, x, lines[line])


@kernel
def _list_differing(conv: np.record, image: np.ndarray, background: np.ndarray, sites: Places) -> int:
    """List the sites at which any channel differs, and return their number. The image must have at least 64 bytes."""
    count, in_sites = 0, conv.in_sites
    for first in range(0, in_sites, 64):
        bits, start = 0, first
        while start < len(image):
            back = max(start + 64 - len(image), 0)
            bits |= differing_bytes(image, start - back, background, start - back) >> back
            prefetch(image, start + len(image))  # where a batch has its next image
            start += in_sites
        if in_sites - first < 64:
            bits &= (1 << (in_sites - first)) - 1
        while bits:
            sites[np.uint64(count)] = first + lowest_bit(bits)
            bits &= bits - 1
            count += 1
    return count


@kernel
def _read_differing(
    conv: np.record, image: np.ndarray, background: np.ndarray, sites: Places, channel: int, x: Floats
) -> None:
    """Write the differences of PLANES channels to x, [sites, PLANES]. Weights of 0 meet those past the last channel."""
    scale = np.float32(conv.scale)
    for plane in range(PLANES):
        start = min(channel + plane, conv.in_channels - 1) * conv.in_sites
        for index in range(len(sites)):
            at = np.uint64(start + sites[index])
            x[np.uint64(index * PLANES + plane)] = np.float32(np.int32(image[at]) - np.int32(background[at])) * scale


@kernel
def _visit(
    conv: np.record, sites: Places, x: Floats, sums: Floats, weights: Floats, touched: Places, backward: bool
) -> None:
    """Add the sites' four inputs to 16 lanes of the `sums` that they feed, or going `backward`, of the `weights`."""
    fan, fan_pitch, tap_size, width = integers(conv.fan), conv.fan_pitch, conv.tap_size, padded(conv.out_channels)
    like = zeros(LANES)
    for index in range(len(sites)):
        a, b = splat_from(x, index * PLANES, like), splat_from(x, index * PLANES + 1, like)
        c, d = splat_from(x, index * PLANES + 2, like), splat_from(x, index * PLANES + 3, like)
        link = sites[index] * fan_pitch
        while fan[np.uint64(link)] >= 0:
            out_site, tap = fan[np.uint64(link)], fan[np.uint64(link + 1)]
            to, at = out_site * width, tap * tap_size
            summed = load(sums, to, like)
            if backward:
                store(weights, at, load(weights, at, like) + a * summed)
                store(weights, at + width, load(weights, at + width, like) + b * summed)
                store(weights, at + 2 * width, load(weights, at + 2 * width, like) + c * summed)
                store(weights, at + 3 * width, load(weights, at + 3 * width, like) + d * summed)
            else:
                change = a * load(weights, at, like) + b * load(weights, at + width, like)
                change = change + c * load(weights, at + 2 * width, like) + d * load(weights, at + 3 * width, like)
                store(sums, to, summed + change)
                touched[np.uint64(out_site)] = 1
            link += 2


@entry_point
def shrink(bands: np.ndarray, small: np.ndarray, sums: np.ndarray) -> None:
    """Average each square of pixels, rounding halves up. [rows, factor, W] -> [rows, W / factor]. `sums` is scratch."""
    factor = bands.shape[1]
    if factor == 2:
        _halve(bands, small)
        return
    share = np.float32(1 / factor**2)
    for row in range(len(bands)):
        for x in range(len(sums)):
            sums[x] = 0
        for k in range(factor):
            line = bands[row, k]
            for x in range(len(sums)):
                sums[x] += line[x]
        for x in range(small.shape[1]):
            summed = 0
            for k in range(factor):
                summed += sums[np.uint64(x * factor + k)]
            small[row, x] = np.float32(summed) * share + np.float32(0.501)


@kernel
def _halve(bands: np.ndarray, small: np.ndarray) -> None:
    """`shrink` by the usual factor, in a loop that the compiler can vectorise."""
    for row in range(len(bands)):
        top, bottom, line = bands[row, 0], bands[row, 1], small[row]
        for x in range(len(line)):
            left, right = np.uint64(2 * x), np.uint64(2 * x + 1)
            line[x] = np.uint16(top[left] + top[right] + bottom[left] + bottom[right] + np.uint8(2)) >> 2
