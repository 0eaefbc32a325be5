"""Reading a torch network as a list of the layers that the kernels have."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_ndqn.native.records import TILE
from sb3_ndqn.networks import torch_private
from sb3_ndqn.networks.cell_codes import CellCodes
from sb3_ndqn.networks.heads import Head
from sb3_ndqn.networks.inputs import Centering, InputLayer
from sb3_ndqn.networks.q_network import QNetwork
from sb3_ndqn.networks.scales import InputScale, ValueScale
from sb3_ndqn.networks.streams import DuelingStreams, Stream
from sb3_ndqn.networks.torsos import CompactTorso, ConvTorso, DataEfficientTorso, MlpTorso, PaddedTorso
from sb3_ndqn.spaces.observations import by_key

_TORSOS = (ConvTorso, DataEfficientTorso, CompactTorso, PaddedTorso)
_KNOWN: set[type[nn.Module]] = {
    QNetwork,
    InputLayer,
    Centering,
    Stream,
    DuelingStreams,
    FlattenExtractor,
    CombinedExtractor,
    NatureCNN,
}
_KNOWN |= {CellCodes, InputScale, ValueScale, MlpTorso, nn.ZeroPad2d}
_KNOWN |= {*_TORSOS, nn.Sequential, nn.ModuleDict, nn.Flatten, nn.Linear, nn.Conv2d, nn.LayerNorm, nn.ReLU}
_FORWARDS = {kind: kind.forward for kind in _KNOWN}


class UnsupportedError(ValueError):
    """The kernels lack something. The message names it, in words that can follow "the kernels lack"."""


class Dense(NamedTuple):
    module: nn.Linear | nn.LayerNorm
    has_relu: bool


class Conv(NamedTuple):
    module: nn.Conv2d
    margins: tuple[tuple[int, ...], ...]  # the zeros above and below its input, and those to the left and right


class Plan(NamedTuple):
    inputs: InputLayer
    spaces: dict[str, spaces.Space]  # the parts of an observation, in the order in which they are joined
    convs: list[Conv]  # each with a ReLU
    flattens_channels_last: bool
    shared: list[Dense]
    streams: list[list[Dense]]  # that of the actions, and then that of the value if there is one
    actions: int
    is_one_box: bool  # or another space whose numbers go in as they are
    images: list[str]  # the parts that users may give with their channels last
    input_units: tuple[np.ndarray, np.ndarray] | None  # the mean and gain of a flat row, where the network keeps them
    value_units: np.ndarray | None


def read_plan(network: nn.Module) -> Plan:
    _require_stock_modules(network)
    assert isinstance(network, QNetwork)
    extractor, parts = network.features_extractor, dict(by_key(network.observation_space))
    convs: list[nn.Module] = []
    shared: list[nn.Module] = []
    if isinstance(extractor, NatureCNN):
        convs, shared = [*extractor.cnn], [*extractor.linear]
        _require(bool(convs) and type(convs.pop()) is nn.Flatten, "convolutions that are not flattened")
    elif isinstance(extractor, _TORSOS):
        convs, shared = [*extractor.convs], [*getattr(extractor, "linear", ())]
    elif isinstance(extractor, MlpTorso):
        shared = [*extractor.linear]
    elif isinstance(extractor, CombinedExtractor):
        _require(all(type(part) is nn.Flatten for part in extractor.extractors.values()), "images within a Dict")
        _require(list(parts) == list(extractor.extractors), "a features extractor that leaves out or reorders keys")
    else:
        _require(type(getattr(extractor, "flatten", None)) is nn.Flatten, "this features extractor")
    inputs, has_images = network.inputs, bool(network.inputs.image_keys)
    _require(has_images or not convs, "convolutions of other inputs than uint8 images")
    _require(bool(convs) or not has_images, "images without convolutions")
    _require(not convs or network.inputs.flat_width >= TILE, f"images of under {TILE} bytes")
    last = network.q_net
    streams = [last.advantage, last.value] if isinstance(last, DuelingStreams) else [last]
    _require(all(type(stream) is Stream for stream in streams), "this q_net")
    dense = [_dense(stream, is_last=True) for stream in streams]
    is_channels_last, actions = not isinstance(extractor, NatureCNN), int(network.action_space.n)
    is_one_box = isinstance(network.observation_space, spaces.Box | spaces.MultiBinary) and not inputs.grids
    images = [key for key, part in parts.items() if is_image_space(part)]
    _require(all(each.is_cpu for each in network.buffers()), "buffers that are not on the CPU")
    input_units = None if inputs.scale is None else (inputs.scale.mean.numpy(), inputs.scale.gain.numpy())
    value_units = None if network.value_scale is None else network.value_scale.moments.numpy()
    layers = _convs(convs), is_channels_last, _dense(shared), dense
    plan = Plan(inputs, parts, *layers, actions, is_one_box, images, input_units, value_units)
    modules = [module for module, _ in chain(plan.convs, plan.shared, *dense)]
    used = [parameter for module in modules for parameter in (module.weight, module.bias)]
    _require(all(parameter is not None for parameter in used), "layers without a bias")
    _require(sorted(map(id, used)) == sorted(map(id, network.parameters())), "unused or shared parameters")
    _require(all(map(is_plain, used)), "weights that are not contiguous float32 on the CPU")
    _require(can_compile(), "their compiler while NUMBA_DISABLE_JIT is set")
    return plan


def can_compile() -> bool:
    """The kernels call LLVM directly, so they cannot run as plain Python."""
    import numba  # slow to import, and of no use to a model on torch

    return not numba.config.DISABLE_JIT


def is_plain(tensor: object) -> bool:
    return isinstance(tensor, th.Tensor) and tensor.dtype == th.float32 and tensor.is_cpu and tensor.is_contiguous()


def _require_stock_modules(network: nn.Module) -> None:
    _require(type(network) is QNetwork, f"the network {type(network).__name__}")
    _require(type(network.head) is Head, f"the head {type(network.head).__name__}")
    _require(bool(network.heads == 1), "ensemble")
    _require(not network.noise_width, "noisy")
    _require(not any(torch_private.GLOBAL_HOOKS), "global hooks")
    for name, module in network.named_modules(prefix="q_net"):
        _require(type(module) in _KNOWN, f"the {type(module).__name__} at {name}")
        _require(not any(torch_private.hooks(module)), f"the hook on {name}")
        is_overridden = any(callable(getattr(type(module), key, None)) for key in vars(module))
        _require(not is_overridden and type(module).forward is _FORWARDS[type(module)], f"the method set on {name}")


def _convs(modules: list[nn.Module]) -> list[Conv]:
    left, convs = list(modules), []
    while left:
        margins = cast(nn.ZeroPad2d, left.pop(0)).padding if type(left[0]) is nn.ZeroPad2d else (0, 0, 0, 0)
        _require([type(module) for module in left[:2]] == [nn.Conv2d, nn.ReLU], "this order of convolutions")
        conv = cast(nn.Conv2d, left[0])
        _require((conv.groups, conv.dilation, conv.padding) == (1, (1, 1), (0, 0)), f"the convolution {conv}")
        _require(len(margins) == 4 and min(margins) >= 0, f"the padding {margins}")
        convs.append(Conv(conv, (margins[2:], margins[:2])))
        del left[:2]
    return convs


def _dense(modules: Iterable[nn.Module], is_last: bool = False) -> list[Dense]:
    """A ReLU must precede every linear layer but the first, as the kernels may give an input of 0 no gradient."""
    left, layers = list(modules), []
    while left:
        kinds = [type(module) for module in left[:3]]
        size = 3 if kinds == [nn.Linear, nn.LayerNorm, nn.ReLU] else 2 if kinds[:2] == [nn.Linear, nn.ReLU] else 1
        _require(size > 1 or (is_last and kinds == [nn.Linear]), "this order of layers")
        weighted = [module for module in left[:size] if isinstance(module, nn.Linear | nn.LayerNorm)]
        layers += [Dense(module, has_relu=size > 1 and module is weighted[-1]) for module in weighted]
        del left[:size]
    _require(not is_last or (bool(layers) and not layers[-1].has_relu), "a stream that does not end in a linear layer")
    return layers


def _require(condition: bool, lacking: str) -> None:
    if not condition:
        raise UnsupportedError(lacking)
