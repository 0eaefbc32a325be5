"""Noticing what users do to a network between steps."""

from itertools import chain

from torch import Tensor, nn

from sb3_ndqn.common import torch_private


class Watch:
    """Sees a replaced module, method or tensor, and a hook. A change to the values within a tensor is none of these."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.tensors: list[Tensor] = [*network.parameters(), *network.buffers()]
        modules = list(network.modules())
        self._members = [members for module in modules for members in torch_private.members(module)]
        self._members = [members for members in self._members if members]
        self._hooks = [*torch_private.GLOBAL_HOOKS, *chain.from_iterable(map(torch_private.hooks, modules))]
        self._dicts = [
            *map(vars, modules),
            *(members for module in modules for members in torch_private.members(module)),
        ]
        # While these live, nothing new can take their ids or addresses.
        self._alive = [*chain.from_iterable(map(dict.values, self._members)), *map(Tensor.detach, self.tensors)]
        self._seen = self._look()

    def follows(self, network: nn.Module) -> bool:
        """Whether that is this network, as it was. It is asked at every step, so it walks no tree."""
        return network is self.network and self._look() == self._seen

    def _look(self) -> tuple[object, ...]:
        members = list(map(id, chain.from_iterable(map(dict.values, self._members))))
        return members, list(map(Tensor.data_ptr, self.tensors)), any(self._hooks), sum(map(len, self._dicts))
