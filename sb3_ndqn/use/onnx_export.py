"""A model as one ONNX file, with its preprocessing inside."""

import json
import logging
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch as th
from gymnasium.spaces import Dict, Discrete, MultiDiscrete
from torch import Tensor, nn

from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.networks.ensemble import vote
from sb3_ndqn.networks.network import as_network
from sb3_ndqn.networks.q_network import state_width
from sb3_ndqn.networks.scales import InputScale
from sb3_ndqn.networks.torch_private import player_of
from sb3_ndqn.persistence.atomic import atomic_write
from sb3_ndqn.spaces.actions import Actions, choice_counts
from sb3_ndqn.spaces.checks import LARGEST
from sb3_ndqn.spaces.masks import KEY as MASK_KEY
from sb3_ndqn.spaces.observations import by_key, from_keys
from sb3_ndqn.use.onnx_layers import exportable

_CHECKED_BATCHES = (1, 7)
_TOLERANCE = 1e-3  # as a share of the largest Q-value


class _Input:
    """One array of the observations. The file takes it as the env gives it, and makes it into what the model takes."""

    def __init__(self, model: NDQN, network: nn.Module, key: str, space: Any) -> None:
        record = model.training_run.record
        self.space = space
        self._units = _autoscale_units(network, key)
        self.field = record.layout and record.layout.fields[key]
        self.name = self.field.name if self.field else key if isinstance(model.observation_space, Dict) else "obs"
        self._normalization: Any = record.normalization or {}
        self._statistics: Any = self._normalization and self._normalization["parts"].get(key)
        if self._statistics:
            mean = self._statistics["mean"]
            deviation = np.sqrt(self._statistics["var"] + self._normalization["epsilon"])
            frames = np.array(space.shape) // mean.shape  # the Zoo stacks after it normalises
            self._mean, self._deviation = (th.tensor(np.tile(part, frames)).float() for part in (mean, deviation))

    def convert(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the network's input, and for each row whether `predict` would take it."""
        if self.field:
            values = values if self.field.start is None else values - th.tensor(self.field.start)
            values = values.reshape(values.shape[0], -1) if self.field.flat else values
        if isinstance(self.space, Discrete | MultiDiscrete):
            choices = values.long().clamp(min=0).minimum(th.tensor(choice_counts(self.space)) - 1)  # safe to look up
            return choices, (choices == values).reshape(values.shape[0], -1).all(dim=1)
        if self._statistics:
            clip = self._normalization["clip"]
            return ((values.float() - self._mean) / self._deviation).clamp(-clip, clip), _is_in_range(values)
        return values, _is_in_range(values)

    def example(self, rows: int) -> Tensor:
        space, rng = deepcopy(self.space), np.random.default_rng(rows)
        space.seed(rows)
        values = np.stack([space.sample() for _ in range(rows)])
        if self._statistics:
            normal = rng.standard_normal(values.shape) * self._deviation.numpy() + self._mean.numpy()
            values = normal.astype(self._statistics["dtype"])
        elif values.dtype.kind == "f":  # bounds are often vast
            mean, gain = self._units  # autoscale might cut off all other values, and the check would see nothing
            normal = mean + rng.standard_normal(values.shape).reshape(rows, -1) / gain
            values = normal.reshape(values.shape).clip(space.low, space.high).astype(values.dtype)
        if self.field:
            start = np.asarray(self.field.start or 0, values.dtype)
            values = values.reshape(rows, *self.field.shape) + start
        return th.from_numpy(values)


def _autoscale_units(network: nn.Module, key: str) -> tuple[Any, Any]:
    """Return the mean that `autoscale` takes from each number of an input, and the gain that it then applies."""
    for scale in network.modules():
        if isinstance(scale, InputScale) and key in scale.places:
            return scale.mean[scale.places[key]].numpy(), scale.gain[scale.places[key]].numpy()
    return 0.0, 1.0


def _is_in_range(batch: Tensor) -> Tensor:
    return (batch.reshape(batch.shape[0], -1).float().abs() <= LARGEST).all(dim=1)


class _Actions(nn.Module):
    """Turns indices into the env's numbers. The parts of a Tuple or Dict are laid out in one row."""

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        numbers, is_real = actions.numbers(), actions.parts.is_real.any()
        self.numbers = th.from_numpy(numbers.astype(np.float32 if is_real else np.int64))
        self.no_action = th.nan if is_real else min(-1, int(numbers.min()) - 1)  # as a file cannot raise an error
        self.starts = th.from_numpy(actions.outputs_of(np.zeros(actions.index_shape, np.int64)))
        self.shape = (len(actions.sizes),) if actions.space.shape is None else actions.space.shape

    def forward(self, indices: Tensor, has_answer: Tensor) -> Tensor:
        numbers = self.numbers[indices + self.starts].masked_fill(~has_answer[:, None], self.no_action)
        return numbers.reshape(numbers.shape[0], *self.shape)


class _Graph(nn.Module):
    """Takes the observations, then any mask that comes beside them, then a recurrent network's state."""

    def __init__(self, model: NDQN) -> None:
        super().__init__()
        actions, masks = model.training_run.actions, model.training_run.masks
        self.network: Any = deepcopy(player_of(model.policy)).cpu().eval()
        parts = by_key(model.observation_space)
        self.observed = {key: _Input(model, self.network, key, space) for key, space in parts.items()}
        self.state_width = state_width(self.network)
        self.mask_key = masks.key if masks.has_key else None
        self.takes_mask = masks.source is not None and not masks.has_key
        self.mask_width = (masks.has_key and masks.width) or actions.count
        self.mask_columns = th.from_numpy(actions.mask_columns(self.mask_width))
        self.actions = _Actions(actions)
        self.outputs = ["q_values", "action", *["next_state"] * bool(self.state_width)]
        extras = [MASK_KEY] * self.takes_mask + ["state"] * bool(self.state_width)
        names = (each.name for each in self.observed.values())
        self.inputs = [f"obs_{name}" if name in extras + self.outputs else name for name in names] + extras

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        given = dict(zip(self.observed, inputs, strict=False))
        converted = {key: each.convert(given[key]) for key, each in self.observed.items()}
        obs = from_keys({key: values for key, (values, _) in converted.items()})
        is_sound = th.stack([is_taken for _, is_taken in converted.values()]).all(dim=0)
        if self.state_width:
            by_head, *state = self.network.step(obs, inputs[-1])
            is_sound = is_sound & _is_in_range(inputs[-1])
        else:
            by_head, state = as_network(self.network).by_head(obs), []
        allowed, has_answer = by_head, is_sound
        branches = as_network(self.network).branches
        if self.takes_mask or self.mask_key:
            mask = given[self.mask_key] if self.mask_key else inputs[len(given)]
            flags = mask.flatten(1)[:, -self.mask_width :].float().abs()  # old runtimes compare no int8
            is_legal = flags[:, self.mask_columns].amin(dim=2) != 0
            allowed = by_head.masked_fill(~is_legal[:, None], -th.inf)
            has_answer = is_sound & (branches.best_values(is_legal.float() - 1) == 0)  # each branch has a legal choice
        actions = self.actions(vote(allowed, branches), has_answer)
        return by_head.mean(dim=1).masked_fill(~is_sound[:, None], th.nan), actions, *state

    def examples(self, rows: int) -> list[Tensor]:
        generator = th.Generator().manual_seed(rows)
        mask = th.rand(rows, self.mask_width, generator=generator) < 0.5
        state = th.rand(rows, self.state_width, generator=generator)
        extras = [mask] * self.takes_mask + [state] * bool(self.state_width)
        return [each.example(rows) for each in self.observed.values()] + extras


def export_onnx(model: NDQN, path: Path) -> dict[str, Any]:
    """Write the file, once onnxruntime has been seen to agree with the model. Returns what it takes, and the error."""
    graph = _Graph(model).eval()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the libraries that it did not find
    with atomic_write(path, ".onnx") as file, warnings.catch_warnings(action="ignore"):
        try:
            program: Any = th.onnx.export(
                exportable(graph),
                (graph.examples(3),),
                input_names=graph.inputs,
                output_names=graph.outputs,
                dynamic_shapes=([{0: th.export.Dim("batch")}] * len(graph.inputs),),
                dynamo=True,
                verbose=False,
            )
        except th.onnx.OnnxExporterError as error:
            raise ValueError(f"torch cannot export this network, so nothing was written: {error.__cause__}") from error
        program.model.metadata_props["env"] = json.dumps(model.training_run.record.recipe, default=str)
        if (provenance := model.training_run.provenance) is not None:
            program.model.metadata_props["table"] = json.dumps(provenance.coding._asdict())
        for node in program.model.graph:
            node.metadata_props.clear()  # stack traces, with the paths of this machine
        content = program.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        error_seen = max(_check(session, graph, rows) for rows in _CHECKED_BATCHES)
        file.write(content)
    return {"inputs": {each.name: (each.type, each.shape) for each in session.get_inputs()}, "error": error_seen}


@th.no_grad()
def _check(session: onnxruntime.InferenceSession, graph: _Graph, rows: int) -> float:
    """Return how far the session's Q-values are from torch's. Raises a ValueError if the two disagree."""
    inputs = graph.examples(rows)
    q_values, actions, *state = session.run(None, dict(zip(graph.inputs, map(Tensor.numpy, inputs), strict=True)))
    own_q, own_actions, *own_state = map(Tensor.numpy, graph(inputs))
    error = float(np.abs(q_values - own_q).max())
    is_close_call = (np.diff(np.sort(own_q), axis=1) <= 2 * error).any(axis=1)
    actions_agree = np.array_equal(actions[~is_close_call], own_actions[~is_close_call], equal_nan=True)
    if not (error <= _TOLERANCE * np.abs(own_q).max() and actions_agree and np.allclose(state, own_state, atol=1e-3)):
        raise ValueError(f"onnxruntime disagrees with the model (Q-values by {error:.3g}), so nothing was written.")
    return error
