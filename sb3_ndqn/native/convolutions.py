"""The tables from which the kernels learn a convolution's geometry. `records.CONV` describes them."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import Tensor

from sb3_ndqn.native.records import CHUNK, PARTS, PLANES, padded
from sb3_ndqn.native.support import require
from sb3_ndqn.networks.inputs import InputLayer

MISFIT = "layers whose shapes do not fit together"


class Maps(NamedTuple):
    """Images, or the result of a convolution."""

    shape: tuple[int, ...]  # channels, height, width
    margins: tuple[int, ...] = (0, 0, 0, 0)  # the zeros to the left, to the right, above and below


class Convolution:
    """Plans the fields of one convolution's record, for passes of so many `rows`, the background's included.

    The first one of a network is given its `inputs`.
    """

    def __init__(self, layer: Any, maps: Maps, rows: int, inputs: InputLayer | None) -> None:
        is_plain = (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        require(is_plain and isinstance(layer.padding, tuple), f"the convolution {layer}")
        above, beside = layer.padding
        maps = Maps(maps.shape, tuple(np.add(maps.margins, (beside, beside, above, above)).tolist()))
        channels, outputs, kernel = maps.shape[0], len(layer.weight), tuple(layer.weight.shape[2:])
        fan, sides = _fan(maps, kernel, layer.stride)
        taps, sites, width = math.prod(kernel), math.prod(sides), padded(outputs)
        tap_size = -(-channels // PLANES) * PLANES * width
        self.result = Maps((outputs, *sides))
        self.numbers: dict[str, float] = {"in_channels": channels, "out_channels": outputs, "taps": taps}
        self.numbers |= {"in_sites": len(fan), "out_sites": sites, "fan_pitch": fan.shape[1], "tap_size": tap_size}
        self.tables = {"fan": th.from_numpy(fan)}
        # The lengths of the memory that the kernels write to, going forward and going back
        self.sizes = {"packed": taps * tap_size, "y": rows * sites * width, "background": sites * width}
        self.sizes |= {"sites": rows * (sites + 1), "touched": rows * sites}
        self.gradient_sizes = {"dy": rows * sites * width, "d_shared": PARTS * sites * width}
        self.gradient_sizes["d_packed"] = PARTS * taps * tap_size
        if inputs is None:
            self.sizes["sums"] = PARTS * CHUNK * sites * width
            self.sizes["links"] = PARTS * padded(taps * (1 + 2 * CHUNK * sites))
            self.gradient_sizes["reverse"] = taps * outputs * padded(channels)
            self.sizes |= {"live_inputs": PARTS * 2 * padded(channels), "live_outputs": PARTS * 2 * width}
        else:
            self._plan_pixels(inputs, maps, kernel, layer.stride)
            self.tables["packed_rows"] = _count(taps)[:, None] * tap_size + _count(channels) * width
            self.sizes["sums"] = PARTS * sites * width
            self.tables["site_rows"] = _count(sites) * width

    def _plan_pixels(self, inputs: InputLayer, images: Maps, kernel: tuple[int, ...], stride: tuple[int, ...]) -> None:
        (channels, height, width), (left, right, top, bottom) = images
        centre, scale = inputs.centre_and_scale() if inputs.image_keys else (None, 1.0)
        if centre is not None:
            is_plain = centre.dtype == th.float32 and centre.is_contiguous()
            require(is_plain and centre.shape == (height, width, channels), MISFIT)
            self.tables["centre"] = centre
        whole = channels, top + height + bottom, left + width + right
        start = math.prod(images.shape) if any(images.margins) else 0
        places = _count(math.prod(whole)).view(whole)
        self.tables |= {
            "corners": start + places[0].unfold(0, kernel[0], stride[0]).unfold(1, kernel[1], stride[1])[:, :, 0, 0],
            "offsets": places[:, : kernel[0], : kernel[1]].permute(1, 2, 0),
            "lines": start + places[:, top : top + height, left],
        }
        self.numbers |= {"scale": scale, "padded_size": places.numel() if start else 0}
        self.numbers["reads_floats"] = not inputs.image_keys
        self.sizes["links"] = PARTS * padded(height * width)
        self.sizes["pixels"] = PARTS * padded(max(start + places.numel(), PLANES * height * width))


def _count(end: int) -> Tensor:
    return th.arange(end, dtype=th.int32)


@cache
def _fan(maps: Maps, kernel: tuple[int, ...], stride: tuple[int, ...]) -> tuple[np.ndarray, tuple[int, int]]:
    """Return for each input site its pairs of output site and tap, and then -1. Also return the output's sides."""
    (_, height, width), (left, right, top, bottom) = maps
    out = (top + height + bottom - kernel[0]) // stride[0] + 1, (left + width + right - kernel[1]) // stride[1] + 1
    require(min(out) > 0, MISFIT)
    out_y, out_x, tap_y, tap_x = np.indices((*out, *kernel)).reshape(4, -1)
    y, x = out_y * stride[0] + tap_y - top, out_x * stride[1] + tap_x - left
    links = np.stack([y * width + x, out_y * out[1] + out_x, tap_y * kernel[1] + tap_x])
    links = links[:, (y >= 0) & (y < height) & (x >= 0) & (x < width)]
    site, out_site, tap = links[:, links[0].argsort(kind="stable")]
    counts = np.bincount(site, minlength=height * width)
    rank = np.arange(len(site)) - (counts.cumsum() - counts)[site]
    fan = np.full((len(counts), 2 * counts.max() + 1), -1, np.int32)
    fan[site, 2 * rank], fan[site, 2 * rank + 1] = out_site, tap
    return fan, out
