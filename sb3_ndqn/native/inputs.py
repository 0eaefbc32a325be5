"""Observations as the kernels take them: a flat row for each."""

import numpy as np
from gymnasium import spaces

from sb3_ndqn.native.plan import Plan
from sb3_ndqn.networks.scales import INPUT_LIMIT
from sb3_ndqn.spaces.observations import Observation, by_key


def flat_rows(plan: Plan, batch: Observation) -> np.ndarray | None:
    """Bytes for images, and otherwise floats as SB3 preprocesses them. None if the batch is not in the usual form."""
    if plan.convs:
        return _pixels(plan, batch) if isinstance(batch, np.ndarray) and batch.dtype == np.uint8 else None
    if plan.is_one_box and type(batch) is np.ndarray:
        rows = batch.reshape(len(batch), -1)
    else:
        rows = np.concatenate([_floats(plan, key, by_key(batch)[key]) for key in plan.spaces], axis=1)
    if rows.shape[1] != plan.inputs.flat_width:
        return None
    if plan.input_units is not None:
        rows = rows - plan.input_units[0]  # before any rounding to float32
        rows *= plan.input_units[1]
        np.maximum(np.minimum(rows, INPUT_LIMIT, out=rows), -INPUT_LIMIT, out=rows)
    return _writable(rows.astype(np.float32, copy=False))


def as_batch(plan: Plan, obs: Observation) -> tuple[Observation, bool] | None:
    """A user's observations with a batch axis, and whether they had one. None leaves other forms to torch."""
    parts, batched = {}, set()
    for key, part in by_key(obs).items():
        if key not in plan.spaces or (shape := plan.spaces[key].shape) is None:
            return None
        part = np.asarray(part)
        if key in plan.images and part.ndim >= 3 and part.shape[-3:] != shape:
            part = np.moveaxis(part, -1, -3)
        if shape not in (part.shape, part.shape[1:]):
            return None
        batched.add(is_batch := part.shape != shape)
        parts[key] = part if is_batch else part[None]
    if len(batched) != 1 or len(parts) != len(plan.spaces) or not all(map(len, parts.values())):
        return None
    return parts if isinstance(obs, dict) else parts[key], is_batch


def _floats(plan: Plan, key: str, part: np.ndarray) -> np.ndarray:
    rows, space = part.reshape(len(part), -1), plan.spaces[key]
    if key in plan.inputs.grids:
        return plan.inputs.grids[key].in_numpy(rows)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return rows
    sizes = np.ravel(space.nvec if isinstance(space, spaces.MultiDiscrete) else getattr(space, "n", 0))
    codes = rows.astype(np.int64)
    if np.count_nonzero(codes.view(np.uint64) >= sizes.astype(np.uint64)):
        raise ValueError(
            f"Observations must be whole numbers from 0, within {space}. Got {rows.min()} to {rows.max()}."
        )
    ends = np.add.accumulate(sizes)
    one_hot = np.zeros((len(rows), ends[-1]), np.float32)
    one_hot[np.arange(len(rows))[:, None], codes + (ends - sizes)] = 1
    return one_hot


def _pixels(plan: Plan, images: np.ndarray) -> np.ndarray | None:
    small, factor = plan.inputs.image_shape, plan.inputs.downscale
    if images.shape[1:] != small:
        if images.shape[1:] != (small[0], small[1] * factor, small[2] * factor):
            return None
        from sb3_ndqn.native.kernels.pixels import shrink

        full, images = _writable(images), np.empty((len(images), *small), np.uint8)
        shrink(
            full.reshape(-1, factor, small[2] * factor),
            images.reshape(-1, small[2]),
            np.empty(full.shape[-1], np.int32),
        )
    return _writable(images).reshape(len(images), -1)


def _writable(array: np.ndarray) -> np.ndarray:
    """Numba would compile the kernels again for any other kind of array."""
    return array if array.flags.carray else array.copy()
