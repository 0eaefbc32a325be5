"""Stand-ins for layers that torch cannot write as ONNX."""

from copy import deepcopy
from typing import Any

import torch as th
from torch import Tensor, nn


class _MaxOfWindows(nn.Module):
    """Stands in for `AdaptiveMaxPool2d`, whose windows are constants once the size of the images is known."""

    def __init__(self, size: Any) -> None:
        super().__init__()
        self.rows, self.columns = size if isinstance(size, tuple | list) else (size, size)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        images = images[..., _windows(width, self.columns or width)].amax(dim=-1)
        return images[..., _windows(height, self.rows or height), :].amax(dim=-2)


def _windows(side: int, count: int) -> Tensor:
    """Return the positions in each window, [count, longest]. A short window repeats its last position."""
    spans = [range(index * side // count, -(-(index + 1) * side // count)) for index in range(count)]
    longest = max(map(len, spans))
    return th.tensor([[*span, *[span[-1]] * (longest - len(span))] for span in spans])


def exportable(network: nn.Module) -> nn.Module:
    """Return a copy of the network that computes the same, with layers that torch can export."""
    network = deepcopy(network)
    for name, layer in list(network.named_modules(remove_duplicate=False)):
        if type(layer) is nn.AdaptiveMaxPool2d and not layer.return_indices:
            network.set_submodule(name, _MaxOfWindows(layer.output_size))
    return network.eval()
