"""Noticing what users do to a network between steps, quickly enough to ask at every step."""

from itertools import chain, starmap
from operator import attrgetter

import torch as th
from torch import Tensor, nn

from sb3_ndqn.networks import torch_private

_forward_of = attrgetter("forward")
_LAYER_SETTINGS = ("stride", "padding", "dilation", "eps")  # those that the kernels copy


class LayerWatch:
    """Sees a module that is added, removed or replaced, at any depth. It is far quicker than a `Watch`."""

    def __init__(self, root: nn.Module) -> None:
        self._children = [torch_private.members(module)[0] for module in root.modules()]
        self._seen = list(map(dict, self._children))

    def sees_change(self) -> bool:
        return self._children != self._seen


class Watch:
    """Sees a replaced module, method, tensor or setting, and a hook, but no change to the values within a tensor."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        tensors = [*network.parameters(), *network.buffers()]
        self._dense = [each for each in tensors if each.layout == th.strided and not nn.parameter.is_lazy(each)]
        self._modules = modules = list(network.modules())
        self._layers = LayerWatch(network)
        self._members = [each.values() for module in modules for each in torch_private.members(module)[1:] if each]
        self._classes = list(set(map(type, modules)))
        self._attributes = list(map(vars, modules))
        self._settings = [(own, name) for own in self._attributes for name in _LAYER_SETTINGS if name in own]
        self._hooks = [*torch_private.GLOBAL_HOOKS, *chain.from_iterable(map(torch_private.hooks, modules))]
        # While these live, nothing new can take their ids or addresses.
        self._alive = [*chain.from_iterable(self._members), *map(Tensor.detach, self._dense)]
        self._alive += [own[name] for own, name in self._settings]
        self._seen, self._hook_counts = self._look(), list(map(len, self._hooks))
        self._has_hooks, self._hooks_made = any(self._hook_counts), torch_private.hooks_made()

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return Watch, (nn.Module(),)  # a copy follows no network, so whatever was built on the addresses is rebuilt

    def follows(self, network: nn.Module) -> bool:
        """Say whether `network` is the watched one, and is as it was."""
        if (made := torch_private.hooks_made()) != self._hooks_made or self._has_hooks:
            if list(map(len, self._hooks)) != self._hook_counts:
                return False
            self._hooks_made = made
        return network is self._network and not self._layers.sees_change() and self._look() == self._seen

    def _look(self) -> list[object]:
        return [
            *map(type, self._modules),
            *map(_forward_of, self._classes),
            *map(len, self._attributes),
            *map(id, chain(*self._members, starmap(dict.get, self._settings))),  # tensors are not compared by `==`
            *map(Tensor.data_ptr, self._dense),
        ]


class Tether:
    """Pairs the tensors of two networks of one shape, so that the second can follow the first.

    Buffers are not learnt, and so are copied. Only those with `buffers` in their names are.
    """

    def __init__(self, leader: nn.Module, follower: nn.Module, buffers: str = "") -> None:
        self._watches = Watch(leader), Watch(follower)
        self._weights = list[Tensor](follower.parameters()), list[Tensor](leader.parameters())
        own = dict(follower.named_buffers())
        self._buffers = [(own[name], each) for name, each in leader.named_buffers() if buffers in name and name in own]

    def joins(self, leader: nn.Module, follower: nn.Module) -> bool:
        return self._watches[0].follows(leader) and self._watches[1].follows(follower)

    @th.no_grad()
    def pull(self, share: float = 1.0) -> None:
        """Move the follower's weights this share of the way to the leader's."""
        if share == 1:
            torch_private.copy_each(*self._weights)
        else:
            torch_private.lerp_each(*self._weights, share)
        for own, wanted in self._buffers:
            own.copy_(wanted)
