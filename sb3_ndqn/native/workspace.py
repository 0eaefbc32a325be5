"""The memory for a network's passes, and the tables that show it to the kernels."""

import math
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch as th
from torch import Tensor, nn

from sb3_ndqn.native.plan import Conv, Dense, Plan, UnsupportedError
from sb3_ndqn.native.records import CONV, DUELING, LANES, LAYER, LINEAR, MAX_THREADS, NORM, TILE, padded

Span = tuple[int, int]
_NOTHING: Span = (0, 0)


def span(tensor: Tensor) -> Span:
    return tensor.data_ptr(), tensor.numel()


class _Rows:
    """A layer's outputs for all rows, and their gradient."""

    def __init__(self, width: int, values: Tensor, gradient: Span) -> None:
        self.width, self.array, self.values, self.gradient = width, values.numpy(), span(values), gradient


class Workspace:
    """For passes of up to `rows` observations. With `gradients`, a tensor for each parameter, it can also go backward.

    Raises UnsupportedError unless each layer fits the one before, as the kernels check no index.
    """

    def __init__(self, plan: Plan, rows: int, gradients: Mapping[Tensor, Tensor] | None = None) -> None:
        self.rows, self._gradients = rows, gradients
        self._alive: list[Tensor] = []  # all that the tables point to
        self._entries: list[dict[str, object]] = []
        self.convs: np.ndarray | None = None
        if plan.convs:
            self.convs, features = self._add_convs(plan)
        else:
            features = self._new_rows(plan.inputs.flat_width, has_gradient=False)
        first = features
        features = self._add_chain(plan.shared, features, is_relative=bool(plan.convs))
        outputs, *value = (self._add_chain(s, features, bool(plan.convs) and features is first) for s in plan.streams)
        if value:
            _require_fit(value[0].width, 1)
            outputs = self._add_layer(DUELING, outputs, outputs.width, other=value[0].values, d_other=value[0].gradient)
        self.layers = _table(LAYER, self._entries)
        pixels = 0 if self.convs is None else plan.inputs.flat_width + int(self.convs["padded_size"][0])
        scratch = padded(max((TILE + 1) * (TILE + padded(rows + 2)), pixels))
        self.scratches = self._new(MAX_THREADS * scratch).numpy().reshape(MAX_THREADS, scratch)
        self.q_values = outputs.array.reshape(1 + rows, -1)[1:, : outputs.width]

    def _new(self, size: int, dtype: th.dtype = th.float32) -> Tensor:
        """Zeros that start on a cache line. Pages that are never written take no memory."""
        raw = np.zeros(size + LANES, np.float32)
        self._alive.append(th.from_numpy(raw[(skip := -raw.ctypes.data % 64 // 4) : skip + size]).view(dtype))
        return self._alive[-1]

    def _new_gradient(self, size: int) -> Span:
        return _NOTHING if self._gradients is None else span(self._new(size))

    def _new_rows(self, width: int, has_gradient: bool = True) -> _Rows:
        size = (1 + self.rows) * padded(width)
        return _Rows(width, self._new(size), self._new_gradient(size) if has_gradient else _NOTHING)

    def _weights(self, module: nn.Module) -> dict[str, Span]:
        spans: dict[str, Span] = {}
        for name, parameter in module.named_parameters():
            self._alive.append(parameter.detach())
            spans |= {name: span(parameter)}
            spans |= {} if self._gradients is None else {f"d_{name}": span(self._gradients[parameter])}
        return spans

    def _add_layer(self, kind: int, x: _Rows, outputs: int, **fields: object) -> _Rows:
        y = self._new_rows(outputs)
        shapes = {"kind": kind, "inputs": x.width, "outputs": outputs}
        self._entries.append(shapes | {"x": x.values, "dx": x.gradient, "y": y.values, "dy": y.gradient} | fields)
        return y

    def _add_chain(self, chain: list[Dense], x: _Rows, is_relative: bool) -> _Rows:
        for module, has_relu in chain:
            width, weights = len(module.weight), self._weights(module)
            _require_fit((module.weight.shape[-1], module.bias.shape), (x.width, (width,)))
            if isinstance(module, nn.LayerNorm):
                _require_fit(module.weight.ndim, 1)
                other, d_other = (span(self._new(size)) for size in ((1 + self.rows) * padded(width), 1 + self.rows))
                x = self._add_layer(
                    NORM, x, width, has_relu=True, eps=module.eps, other=other, d_other=d_other, **weights
                )
            else:
                fields: dict[str, object] = {"has_relu": has_relu, "relative": is_relative}
                fields |= {"other": self._new_gradient(width * padded(1 + self.rows))}
                x = self._add_layer(LINEAR, x, width, **fields, **weights)
            is_relative = False
        return x

    def _add_convs(self, plan: Plan) -> tuple[np.ndarray, _Rows]:
        channels, *sides = plan.inputs.image_shape
        centre, scale = plan.inputs.centre_and_scale()
        if centre is not None:
            _require_fit((centre.shape, centre.dtype, centre.is_contiguous()), ((*sides, channels), th.float32, True))
            self._alive.append(centre)
        entries: list[dict[str, object]] = []
        for conv, margins in plan.convs:
            _require_fit((conv.weight.shape[1], conv.bias.shape), (channels, conv.weight.shape[:1]))  # type: ignore[union-attr]
            kernel = tuple(conv.weight.shape[2:])
            fan, out_sides = _fan(tuple(sides), kernel, conv.stride, margins)
            self._alive.append(th.from_numpy(fan))
            out_channels, taps, sites = len(conv.weight), kernel[0] * kernel[1], out_sides[0] * out_sides[1]
            row, packed = sites * padded(out_channels), channels * taps * (padded(out_channels) + LANES)
            entries.append(
                {"in_channels": channels, "out_channels": out_channels, "in_sites": len(fan), "out_sites": sites}
                | {"taps": taps, "fan": span(self._alive[-1]), "fan_pitch": fan.shape[1], **self._weights(conv)}
                | {"packed": span(self._new(packed)), "d_packed": self._new_gradient(packed)}
                | {"y": span(self._new((1 + self.rows) * row)), "dy": self._new_gradient((1 + self.rows) * row)}
                | {"sites": span(self._new((1 + self.rows) * (sites + 1), th.int32))}
                | {"touched": span(self._new((1 + self.rows) * sites, th.int32)), "background": span(self._new(row))}
            )
            channels, sides = out_channels, list(out_sides)
        flat = self._new_rows(channels * sites)
        site_step, channel_step = (channels, 1) if plan.flattens_channels_last else (1, sites)
        entries[0] |= {"centre": _NOTHING if centre is None else span(centre), "scale": scale}
        entries[0] |= self._patches(plan.inputs.image_shape, plan.convs[0])
        entries[-1] |= {"flat": flat.values, "d_flat": flat.gradient, "flat_pitch": padded(flat.width)}
        entries[-1] |= {"site_step": site_step, "channel_step": channel_step}
        return _table(CONV, entries), flat

    def _patches(self, shape: tuple[int, ...], conv: Conv) -> dict[str, object]:
        (top, bottom), (left, right) = conv.margins
        whole = shape[0], top + shape[1] + bottom, left + shape[2] + right
        start = 0 if whole == shape else math.prod(shape)
        places = th.arange(math.prod(whole), dtype=th.int32).view(whole)
        (height, width), (down, across) = conv.module.weight.shape[2:], conv.module.stride
        tables = {
            "corners": start + places[0, : whole[1] - height + 1 : down, : whole[2] - width + 1 : across],
            "offsets": places[:, :height, :width],
            "lines": start + places[:, top : top + shape[1], left],
        }
        tables = {name: table.contiguous() for name, table in tables.items()}
        self._alive += tables.values()
        return {"padded_size": places.numel() if start else 0, **{name: span(each) for name, each in tables.items()}}


@cache
def _fan(
    sides: tuple[int, ...], kernel: tuple[int, ...], stride: tuple[int, ...], margins: tuple[tuple[int, ...], ...]
) -> tuple[np.ndarray, tuple[int, ...]]:
    """For each input site, a count and then that many pairs of output site and tap. Also the output's sides."""
    out = tuple((sides[axis] + sum(margins[axis]) - kernel[axis]) // stride[axis] + 1 for axis in range(2))
    _require_fit(min(out) > 0, True)
    out_y, out_x, tap_y, tap_x = np.indices((*out, *kernel)).reshape(4, -1)
    y, x = out_y * stride[0] + tap_y - margins[0][0], out_x * stride[1] + tap_x - margins[1][0]
    links = np.stack([y * sides[1] + x, out_y * out[1] + out_x, tap_y * kernel[1] + tap_x])
    links = links[:, (y >= 0) & (y < sides[0]) & (x >= 0) & (x < sides[1])]
    site, out_site, tap = links[:, links[0].argsort(kind="stable")]
    counts = np.bincount(site, minlength=sides[0] * sides[1])
    rank = np.arange(len(site)) - (counts.cumsum() - counts)[site]
    fan = np.zeros((len(counts), 1 + 2 * counts.max()), np.int32)
    fan[:, 0], fan[site, 1 + 2 * rank], fan[site, 2 + 2 * rank] = counts, out_site, tap
    return fan, out


def _table(record: np.dtype, entries: list[dict[str, object]]) -> np.ndarray:
    table = np.zeros(len(entries), record)
    for index, entry in enumerate(entries):
        for name, value in entry.items():
            table[name][index] = value
    return table


def _require_fit(found: object, wanted: object) -> None:
    if found != wanted:
        raise UnsupportedError("layers whose shapes do not fit together")
