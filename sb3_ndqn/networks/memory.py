"""The LSTM of a recurrent network. A state is its two vectors side by side, [B, 2 * size]."""

import torch as th
from torch import Tensor, nn

from sb3_ndqn.networks.operations import Operations, Weights, side_by_side
from sb3_ndqn.transition import Sequences


class Memory(nn.Module):
    """An LSTM that passes its inputs on beside its outputs, so that what needs no memory is learnt as quickly."""

    def __init__(self, features: int, size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(int(features), size)  # a MultiDiscrete gives its width as a NumPy integer
        self.width, self.state_width = features + size, 2 * size
        with th.no_grad():  # from units that keep nothing to those that keep it for 50 steps, and take in as little
            keeping = th.linspace(-3, 4, size)
            self.lstm.get_parameter("bias_ih_l0")[: 2 * size] = th.cat([-keeping, keeping])

    def forward(self, features: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Take one step, from the start of an episode if there is no state. -> [B, width], [B, 2 * size]."""
        state = features.new_zeros(features.shape[0], self.state_width) if state is None else state
        hidden, cell = state.chunk(2, dim=1)
        weights, own_weights, bias, own_bias = self.lstm.all_weights[0]
        gates = nn.functional.linear(features, weights, bias) + nn.functional.linear(hidden, own_weights, own_bias)
        taken, kept, news, shown = gates.chunk(4, dim=1)
        cell = kept.sigmoid() * cell + taken.sigmoid() * news.tanh()
        hidden = shown.sigmoid() * cell.tanh()
        return th.cat([features, hidden], dim=1), th.cat([hidden, cell], dim=1)

    def state_operations(self, operations: Operations, source: str) -> str:
        if type(self.lstm) is not nn.LSTM or len(self.lstm.all_weights[0]) != 4:
            return operations.apply(self.lstm, source)
        weights, own_weights, bias, own_bias = self.lstm.all_weights[0]
        gates = operations.add("linear", source, layer=Weights(weights, bias))
        hidden = operations.add("lstm", gates, layer=Weights(own_weights, own_bias))
        return operations.add("arrange", source, hidden, layer=side_by_side)

    def unroll(self, features: Tensor, sequences: Sequences) -> Tensor:
        """Take a step for each observation of the sequences. [N, F] -> [N, width]."""
        runs, steps = len(sequences.states), sequences.longest
        with th.autocast(features.device.type, enabled=False):
            features = features.float()
            padded = features.new_zeros(steps * runs, features.shape[1]).index_copy(0, sequences.places, features)
            first = tuple(part.contiguous() for part in sequences.states[None].chunk(2, dim=2))
            outputs, _ = self.lstm(padded.view(steps, runs, -1), first)
        return th.cat([features, outputs.flatten(0, 1).index_select(0, sequences.places)], dim=1)
