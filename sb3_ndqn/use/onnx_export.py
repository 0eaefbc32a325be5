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
from gymnasium import spaces
from torch import Tensor, nn

from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.networks.ensemble import vote
from sb3_ndqn.networks.network import as_network
from sb3_ndqn.networks.q_network import state_width
from sb3_ndqn.networks.torch_private import player_of
from sb3_ndqn.persistence.atomic import atomic_write
from sb3_ndqn.spaces.checks import LARGEST, choice_counts
from sb3_ndqn.spaces.masks import KEY as MASK_KEY
from sb3_ndqn.spaces.observations import by_key, from_keys
from sb3_ndqn.use.onnx_layers import exportable

_OUTPUTS, _STATE, _NEXT_STATE = ["q_values", "action"], "state", "next_state"
_CHECKED_BATCHES = (1, 7)
_TOLERANCE = 1e-3  # as a share of the largest Q-value


class _Normalize(nn.Module):
    def __init__(self, shape: tuple[int, ...], mean: np.ndarray, var: np.ndarray, epsilon: float, clip: float) -> None:
        super().__init__()
        frames = np.array(shape) // mean.shape  # the Zoo stacks after it normalises
        self.mean, self.deviation = (
            th.tensor(np.tile(part, frames)).float() for part in (mean, np.sqrt(var + epsilon))
        )
        self.clip = clip

    def forward(self, values: Tensor) -> Tensor:
        return ((values.float() - self.mean) / self.deviation).clamp(-self.clip, self.clip)


class _Graph(nn.Module):
    def __init__(self, model: NDQN) -> None:
        super().__init__()
        self.network: Any = deepcopy(player_of(model.policy)).cpu().eval()
        self.spaces = dict(by_key(model.observation_space))
        self.dtypes: dict[str, Any] = {key: space.dtype for key, space in self.spaces.items()}
        self.normalizers: dict[str, _Normalize] = {}
        record = model.parts.record.normalization or {"parts": {}}
        for key, part in record["parts"].items():
            shape: Any = self.spaces[key].shape
            self.normalizers[key] = _Normalize(shape, part["mean"], part["var"], record["epsilon"], record["clip"])
            self.dtypes[key] = np.dtype(part["dtype"])
        self.observed, self.state_width = list(self.spaces), state_width(self.network)
        self.fields = {} if (layout := model.parts.record.layout) is None else layout.fields
        actions, masks = model.parts.actions, model.parts.masks
        self.mask_key = masks.key if masks.has_key else MASK_KEY
        self.mask_width = masks.width or actions.count
        self.mask_columns = th.from_numpy(actions.mask_columns(self.mask_width)) if masks.has_key else None
        if masks.has_method and not masks.has_key:
            self.spaces[MASK_KEY], self.dtypes[MASK_KEY] = spaces.MultiBinary(actions.count), np.dtype(bool)
            self.mask_columns = th.arange(actions.count)[:, None]
        numbers = actions.as_numbers().astype(np.int64)
        no_action = np.full_like(numbers[:1], min(-1, numbers.min() - 1))
        self.actions = th.from_numpy(np.concatenate([numbers, no_action]))

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        """A recurrent network's state comes last, among the inputs and among the outputs."""
        parts = dict(zip(self.spaces, inputs, strict=False))
        for key, field in self.fields.items():  # the file takes each as the env gives it
            values = parts[key] if field.start is None else parts[key] - th.tensor(field.start)
            parts[key] = values.reshape(values.shape[0], -1) if field.flat else values
        is_sound = th.stack([_is_sound(parts[key], self.spaces[key]) for key in self.observed]).all(dim=0)
        if self.state_width:
            is_sound = is_sound & _is_sound(inputs[-1], None)
        for key in self.observed:  # the network cannot look up a choice that does not exist
            if isinstance(self.spaces[key], spaces.Discrete | spaces.MultiDiscrete):
                parts[key] = parts[key] * is_sound.reshape(-1, *[1] * (parts[key].ndim - 1))
        obs = from_keys(
            {key: self.normalizers[key](parts[key]) if key in self.normalizers else parts[key] for key in self.observed}
        )
        by_head, *state = (
            self.network.step(obs, inputs[-1]) if self.state_width else [as_network(self.network).by_head(obs)]
        )
        allowed, has_answer = by_head, is_sound
        if self.mask_columns is not None:
            flags = parts[self.mask_key].flatten(1)[:, -self.mask_width :].float().abs()  # old runtimes compare no int8
            is_legal = flags[:, self.mask_columns].amin(dim=2) != 0
            allowed = by_head.masked_fill(~is_legal[:, None], -th.inf)
            has_answer = is_sound & is_legal.any(dim=1)
        choices = vote(allowed) if by_head.shape[1] > 1 else allowed[:, 0].argmax(dim=1)
        choices = th.where(has_answer, choices, len(self.actions) - 1)
        return by_head.mean(dim=1).masked_fill(~is_sound[:, None], th.nan), self.actions[choices], *state

    def examples(self, rows: int) -> list[Tensor]:
        rng, batches = np.random.default_rng(rows), []
        for key, space in self.spaces.items():
            shape, dtype = (rows, *(space.shape or ())), self.dtypes[key]
            if dtype.kind != "f" and key in self.normalizers:
                values = rng.integers(256, size=shape)
            elif key in self.normalizers:
                values = (
                    rng.standard_normal(shape) * self.normalizers[key].deviation.numpy()
                    + self.normalizers[key].mean.numpy()
                )
            elif dtype.kind == "f" and key != self.mask_key:
                values = self._in_units(key, rng.standard_normal(shape)).clip(space.low, space.high)  # type: ignore[attr-defined]
            else:
                space.seed(rows)
                values = np.stack([space.sample() for _ in range(rows)])
            if (field := self.fields.get(key)) is not None:
                values = values.reshape(rows, *field.shape) if field.flat else values
                values = values if field.start is None else values + field.start
            batches.append(th.from_numpy(values.astype(dtype)))
        if self.state_width:
            batches.append(th.from_numpy(rng.uniform(-1, 1, (rows, self.state_width)).astype(np.float32)))
        return batches

    def _in_units(self, key: str, normal: np.ndarray) -> np.ndarray:
        """Under `autoscale`, any others might all be cut off at its limit, and the check would see nothing."""
        scale = getattr(getattr(self.network, "inputs", None), "scale", None)
        if scale is None or key not in scale.places:
            return normal
        mean, gain = (each[scale.places[key]].view(normal.shape[1:]).numpy() for each in (scale.mean, scale.gain))
        return mean + normal / gain


def _is_sound(batch: Tensor, space: spaces.Space | None) -> Tensor:
    """For each row, whether `predict` would take it. A file cannot raise an error."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        rows = batch.reshape(batch.shape[0], -1).long()
        return ((rows >= 0) & (rows < th.tensor(choice_counts(space)))).all(dim=1)
    if batch.is_floating_point():
        return (batch.reshape(batch.shape[0], -1).float().abs() <= LARGEST).all(dim=1)
    return th.ones(batch.shape[0], dtype=th.bool)


def export_onnx(model: NDQN, path: Path) -> dict[str, Any]:
    """Write the file, once onnxruntime has been seen to agree with the model. Returns what it takes, and the error."""
    graph = _Graph(model).eval()
    names = [
        key if isinstance(model.observation_space, spaces.Dict) or key == MASK_KEY else "obs" for key in graph.spaces
    ]
    names = [graph.fields[name].name if name in graph.fields else name for name in names]
    own_inputs, outputs = ([_STATE], [*_OUTPUTS, _NEXT_STATE]) if graph.state_width else ([], _OUTPUTS)
    names = [f"obs_{name}" if name in (*own_inputs, *outputs) else name for name in names] + own_inputs
    batch = th.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the libraries that it did not find
    with atomic_write(path, ".onnx") as file, warnings.catch_warnings(action="ignore"):
        try:
            program: Any = th.onnx.export(
                exportable(graph),
                (graph.examples(3),),
                input_names=names,
                output_names=outputs,
                dynamic_shapes=([{0: batch}] * len(names),),
                dynamo=True,
                verbose=False,
            )
        except th.onnx.OnnxExporterError as error:
            raise ValueError(f"torch cannot export this network, so nothing was written: {error.__cause__}") from error
        recipe = model.parts.record.recipe
        program.model.metadata_props["env"] = json.dumps(recipe and dict(recipe), default=str)
        for node in program.model.graph:
            node.metadata_props.clear()  # stack traces, with the paths of this machine
        content = program.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        error_seen = max(_check(session, graph, names, rows) for rows in _CHECKED_BATCHES)
        file.write(content)
    return {"inputs": {each.name: (each.type, each.shape) for each in session.get_inputs()}, "error": error_seen}


@th.no_grad()
def _check(session: onnxruntime.InferenceSession, graph: _Graph, names: list[str], rows: int) -> float:
    inputs = graph.examples(rows)
    q_values, actions, *state = session.run(
        None, {name: part.numpy() for name, part in zip(names, inputs, strict=True)}
    )
    own_q, own_actions, *own_state = (output.numpy() for output in graph(inputs))
    error, allowed = float(np.abs(q_values - own_q).max()), _TOLERANCE * float(np.abs(own_q).max())
    is_close_call = (np.diff(np.sort(own_q), axis=1) <= 2 * error).any(axis=1)
    states_agree = np.allclose(state, own_state, atol=_TOLERANCE)
    if (
        not (error <= allowed and states_agree)
        or not (is_close_call | (actions == own_actions).reshape(rows, -1).all(axis=1)).all()
    ):
        raise ValueError(f"onnxruntime disagrees with the model (Q-values by {error:.3g}), so nothing was written.")
    return error
