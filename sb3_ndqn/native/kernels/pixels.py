"""The first convolution, which reads bytes. An image is flat, with one channel after another."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point, kernel
from sb3_ndqn.native.kernels.conv import packed_pitch
from sb3_ndqn.native.kernels.rows import padded
from sb3_ndqn.native.kernels.simd import differing_bytes, floats, integers, load, lowest_bit, splat, store, zeros
from sb3_ndqn.native.records import LANES

_VOTERS = 16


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
            leader = image[at] if votes[at] == 0 else background[at]
            background[at] = leader
            votes[at] += np.uint8(1) if image[at] == leader else np.uint8(255)
    differing = 0
    for row in range(voters):
        image, count = images[row], np.int32(0)
        for at in range(len(image)):
            count = np.int32(count + (image[at] != background[at]))
        differing += count
    return differing / (voters * len(background))


@kernel
def _changed(image: np.ndarray, background: np.ndarray, start: int, count: int, row: int) -> int:
    """A bit for each of up to 64 bytes that the row has to visit."""
    wanted = -1 if count == 64 else (1 << count) - 1
    if row == 0 or start + 64 > len(image):
        return wanted
    return wanted & differing_bytes(image, start, background, start)


@kernel
def visit_pixels(conv: np.record, image: np.ndarray, background: np.ndarray, row: int, backward: bool) -> None:
    """Add each pixel that differs to the row's sums, or going `backward`, to the weights' gradient."""
    fan, touched, centre = integers(conv.fan), integers(conv.touched), floats(conv.centre)
    target, source = (floats(conv.d_packed), floats(conv.dy)) if backward else (floats(conv.y), floats(conv.packed))
    width, pitch, scale = padded(conv.out_channels), packed_pitch(conv), np.float32(conv.scale)
    row_start, fan_pitch, in_sites = row * conv.out_sites * width, conv.fan_pitch, conv.in_sites
    for channel in range(conv.in_channels):
        plane, taps_start = channel * in_sites, channel * conv.taps * pitch
        for first in range(0, in_sites, 64):
            bits = _changed(image, background, plane + first, min(64, in_sites - first), row)
            while bits:
                site = first + lowest_bit(bits)
                bits &= bits - 1
                at = np.uint64(plane + site)
                zero = centre[site * conv.in_channels + channel] if row == 0 else np.float32(background[at])
                change = np.float32(image[at]) - zero
                if change == 0:
                    continue
                value, start = splat(change * scale, zeros(LANES)), site * fan_pitch
                for link in range(start + 1, start + 1 + 2 * fan[np.uint64(start)], 2):
                    out_site, tap = fan[np.uint64(link)], fan[np.uint64(link + 1)]
                    sums, weights = row_start + out_site * width, taps_start + tap * pitch
                    to, origin = (weights, sums) if backward else (sums, weights)
                    touched[np.uint64(out_site)] = not backward
                    for lane in range(0, width, LANES):
                        store(
                            target,
                            to + lane,
                            load(target, to + lane, value) + value * load(source, origin + lane, value),
                        )


@entry_point
def shrink(bands: np.ndarray, small: np.ndarray, sums: np.ndarray) -> None:
    """Average each square of pixels, rounding halves up. [rows, factor, W] -> [rows, W / factor]. `sums` is scratch."""
    factor = bands.shape[1]
    share = np.float32(1 / factor**2)
    for row in range(len(bands)):
        for x in range(len(sums)):
            sums[x] = 0
        for line in bands[row]:
            for x in range(len(sums)):
                sums[x] += line[x]
        for x in range(small.shape[1]):
            summed = 0
            for k in range(factor):
                summed += sums[np.uint64(x * factor + k)]
            small[row, x] = np.float32(summed) * share + np.float32(0.501)
