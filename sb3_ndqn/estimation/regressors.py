"""Several small networks that learn side by side. K is the networks, N the rows, and A the actions."""

import numpy as np
import torch as th
from torch import Tensor
from torch.nn import functional as F

_WIDTH, _WEIGHT_DECAY = 32, 0.5
_ROWS_PER_PASS = 8192


class Regressors:
    """Each network predicts a number for each action, in the units of its latest targets.

    :param inputs: [N, inputs], standardised
    :param are_shown: [K, inputs], which inputs each network may read
    """

    def __init__(self, inputs: np.ndarray, are_shown: np.ndarray, action_count: int, rng: np.random.Generator) -> None:
        def uniform(rows: int, columns: int, size: float) -> Tensor:
            return th.tensor(
                rng.uniform(-size, size, (len(are_shown), rows, columns)), dtype=th.float32, requires_grad=True
            )

        self._inputs = th.from_numpy(inputs)
        self._are_shown = th.from_numpy(are_shown)[:, :, None]
        self._first = uniform(inputs.shape[1], _WIDTH, inputs.shape[1] ** -0.5), uniform(1, _WIDTH, 0.5)
        self._second = uniform(_WIDTH, _WIDTH, _WIDTH**-0.5), uniform(1, _WIDTH, 0.1)
        self._last = uniform(_WIDTH, 1 + action_count, 0.01), uniform(1, 1 + action_count, 0)
        self._optimizer = th.optim.AdamW(
            [*self._first, *self._second, *self._last], weight_decay=_WEIGHT_DECAY, fused=True
        )

    @th.enable_grad()
    def learn(self, rows: np.ndarray, actions: np.ndarray, targets: np.ndarray, rate: float) -> None:
        """Take an update for each batch of `rows`, [updates, K, batch]. The `targets` are [K, N], standardised."""
        self._optimizer.param_groups[0]["lr"] = rate
        taken, wanted = th.from_numpy(actions).long(), th.from_numpy(targets).float()
        for batch in th.from_numpy(rows):
            outputs = self._forward(self._inputs[batch]).gather(2, taken[batch][..., None])
            self._optimizer.zero_grad()
            F.mse_loss(outputs[..., 0], wanted.gather(1, batch)).backward()
            self._optimizer.step()

    @th.no_grad()
    def predict(self, actions: np.ndarray) -> np.ndarray:
        """Return each network's outputs for some actions of each row. [N, any] -> [K, N, any]."""
        count, outputs = len(self._are_shown), []
        for inputs, wanted in zip(
            *(each.split(_ROWS_PER_PASS) for each in (self._inputs, th.from_numpy(actions).long())), strict=True
        ):
            outputs.append(self._forward(inputs.expand(count, -1, -1)).gather(2, wanted.expand(count, -1, -1)))
        return th.cat(outputs, dim=1).numpy()

    def _forward(self, inputs: Tensor) -> Tensor:
        """LayerNorm bounds the outputs far from the data. A rare action leans on the value that all actions share."""
        hidden = F.layer_norm(th.baddbmm(self._first[1], inputs, self._first[0] * self._are_shown), [_WIDTH]).relu()
        hidden = F.layer_norm(th.baddbmm(self._second[1], hidden, self._second[0]), [_WIDTH]).relu()
        outputs = th.baddbmm(self._last[1], hidden, self._last[0])
        return outputs[..., :1] + outputs[..., 1:]
