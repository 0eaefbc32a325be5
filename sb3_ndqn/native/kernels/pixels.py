"""The first convolution, which reads bytes. An image is flat, with one channel after another."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point, kernel
from sb3_ndqn.native.kernels.conv import packed_pitch, touched_by
from sb3_ndqn.native.kernels.rows import Floats, copy_floats, padded
from sb3_ndqn.native.kernels.simd import (
    bit_count,
    differing_bytes,
    floats,
    integers,
    load,
    lowest_bit,
    splat,
    splat_from,
    store,
    zeros,
)
from sb3_ndqn.native.records import LANES

_VOTERS = 16
_DENSE_SHARE = 0.15  # of an image's pixels. Beyond it, visiting them all in order is faster than picking them out.


@entry_point
def find_background(images: np.ndarray, background: np.ndarray, votes: np.ndarray) -> float:
    """Set each byte of `background` to the value that most of the first images have there, if there is one.

    Returns the share of their bytes that differ from it. `votes` is scratch of the same size.
    """
    voters = min(len(images), _VOTERS)
    for at in range(len(votes)):
        votes[at] = 0
    for row in range(voters):  # Boyer and Moore's majority vote
        image = images[row]
        for at in range(len(image)):
            pixel, leader, lead = image[at], background[at], votes[at]
            leader = pixel if lead == 0 else leader
            background[at], votes[at] = leader, np.uint8(lead + (np.uint8(1) if pixel == leader else np.uint8(255)))
    differing = 0
    for row in range(voters):
        differing += _count_differing(images[row], background)
    return differing / (voters * len(background))


@kernel
def _count_differing(image: np.ndarray, background: np.ndarray) -> int:
    """Count the bytes that differ, leaving out any after the last whole block of 64."""
    count = 0
    for start in range(0, len(image) - 63, 64):
        count += bit_count(differing_bytes(image, start, background, start))
    return count


@kernel
def convolve_pixels(
    conv: np.record, image: np.ndarray, background: np.ndarray, row: int, backward: bool, x: Floats
) -> None:
    """Add the image to the row's sums, or going `backward`, to the weights' gradient. `x` is scratch."""
    if row > 0 and _count_differing(image, background) <= _DENSE_SHARE * len(image):
        _visit_differing(conv, image, background, row, backward)
        return
    centre, scale, channels = floats(conv.centre), np.float32(conv.scale), conv.in_channels
    if row > 0:
        for at in range(len(image)):
            x[at] = (np.float32(image[at]) - np.float32(background[at])) * scale
    elif not len(centre):
        for at in range(len(image)):
            x[at] = np.float32(image[at]) * scale
    else:
        for channel in range(channels):
            for site in range(conv.in_sites):
                place = np.uint64(channel * conv.in_sites + site)
                x[place] = (np.float32(image[place]) - centre[np.uint64(site * channels + channel)]) * scale
    if conv.padded_size:
        _pad(conv, x, len(image))
    corners, offsets, touched = integers(conv.corners), integers(conv.offsets), touched_by(conv, row)
    width, pitch = padded(conv.out_channels), packed_pitch(conv)
    sums = slice(row * conv.out_sites * width, None)
    if backward:
        _correlate(floats(conv.d_packed), pitch, x, offsets, corners, floats(conv.dy)[sums], width, width)
    else:
        _correlate(floats(conv.y)[sums], width, x, corners, offsets, floats(conv.packed), pitch, width)
        for site in range(len(touched)):
            touched[site] = 1


@kernel
def _pad(conv: np.record, x: Floats, size: int) -> None:
    """Copy the image at the start of `x` to just behind it, with zeros around."""
    lines = integers(conv.lines)
    width = size // len(lines)
    for at in range(size, size + conv.padded_size):
        x[np.uint64(at)] = 0
    for line in range(len(lines)):
        copy_floats(x, line * width, width, x, lines[line])


@kernel
def _correlate(
    y: Floats, y_pitch: int, x: Floats, outer: np.ndarray, inner: np.ndarray, matrix: Floats, pitch: int, width: int
) -> None:
    """Row i of y += x[outer[i] + inner[j]] * row j of the matrix, summed over j. Four rows share each load."""
    last = len(outer) - 1
    for lane in range(0, width, LANES):
        for i in range(0, len(outer), 4):
            starts = outer[i], outer[min(i + 1, last)], outer[min(i + 2, last)], outer[min(i + 3, last)]
            a = b = c = d = zeros(LANES)
            for j in range(len(inner)):
                factors, at = load(matrix, j * pitch + lane, a), inner[j]
                a = a + splat_from(x, starts[0] + at, a) * factors
                b = b + splat_from(x, starts[1] + at, a) * factors
                c = c + splat_from(x, starts[2] + at, a) * factors
                d = d + splat_from(x, starts[3] + at, a) * factors
            for k in range(i, min(i + 4, len(outer))):
                store(y, k * y_pitch + lane, load(y, k * y_pitch + lane, a) + a)
                a, b, c = b, c, d


@kernel
def _visit_differing(conv: np.record, image: np.ndarray, background: np.ndarray, row: int, backward: bool) -> None:
    fan, touched, scale = integers(conv.fan), touched_by(conv, row), np.float32(conv.scale)
    target, source = (floats(conv.d_packed), floats(conv.dy)) if backward else (floats(conv.y), floats(conv.packed))
    width, pitch = padded(conv.out_channels), packed_pitch(conv)
    row_start, fan_pitch, in_sites = row * conv.out_sites * width, conv.fan_pitch, conv.in_sites
    for channel in range(conv.in_channels):
        plane, taps_start = channel * in_sites, channel * conv.taps * pitch
        for first in range(0, in_sites, 64):
            bits = _differing(image, background, plane + first, min(64, in_sites - first))
            while bits:
                site = first + lowest_bit(bits)
                bits &= bits - 1
                at, start = np.uint64(plane + site), site * fan_pitch
                value = splat((np.float32(image[at]) - np.float32(background[at])) * scale, zeros(LANES))
                for link in range(start + 1, start + 1 + 2 * fan[np.uint64(start)], 2):
                    out_site, tap = fan[np.uint64(link)], fan[np.uint64(link + 1)]
                    sums, weights = row_start + out_site * width, taps_start + tap * pitch
                    to, origin = (weights, sums) if backward else (sums, weights)
                    touched[np.uint64(out_site)] = not backward
                    for lane in range(0, width, LANES):
                        product = value * load(source, origin + lane, value)
                        store(target, to + lane, load(target, to + lane, value) + product)


@kernel
def _differing(image: np.ndarray, background: np.ndarray, start: int, count: int) -> int:
    """Return a bit for each of up to 64 bytes that differs. The image must have at least 64."""
    back = max(start + 64 - len(image), 0)
    bits = differing_bytes(image, start - back, background, start - back) >> back
    return bits if count == 64 else bits & ((1 << count) - 1)


@entry_point
def shrink(bands: np.ndarray, small: np.ndarray, sums: np.ndarray) -> None:
    """Average each square of pixels, rounding halves up. [rows, factor, W] -> [rows, W / factor]. `sums` is scratch."""
    factor = bands.shape[1]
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


@entry_point
def shift(images: np.ndarray, offsets: np.ndarray, shifted: np.ndarray) -> None:
    """Move each image up and left by its offsets, and repeat the edge. [B, C, H, W], [B, 2] -> [B, C, H, W]."""
    count, channels, height, width = images.shape
    for row in range(count):
        across = offsets[row, 1]
        first, end = min(max(-across, 0), width), max(min(width - across, width), 0)
        for channel in range(channels):
            for y in range(height):
                line, to = images[row, channel, min(max(y + offsets[row, 0], 0), height - 1)], shifted[row, channel, y]
                for x in range(first):
                    to[x] = line[0]
                for x in range(first, end):
                    to[np.uint64(x)] = line[np.uint64(x + across)]
                for x in range(end, width):
                    to[x] = line[width - 1]
