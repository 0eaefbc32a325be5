"""The tables from which kernels learn a network's shape and where its numbers lie.

A span is an address and a length. Activations are rows of floats, padded with zeros to a multiple of LANES. Row 0 is
the background image's, or unused if the network takes no images.
"""

from typing import NamedTuple

import numpy as np

LANES = 16
TILE = 64  # the inputs that one word of bits can mark
STRIP = 2 * LANES  # the inputs of a linear layer that go back together
PARTS = 8  # the tasks that a batch of images is split into. There are never more threads.
CHUNK = 8  # the images that go through a convolution together
PLANES = 4  # the channels of an image that are read together
_SPAN = (np.int64, 2)


def _record(numbers: str, reals: str, spans: str) -> np.dtype:
    fields = [(name, np.int64) for name in numbers.split()] + [(name, np.float64) for name in reals.split()]
    return np.dtype([*fields, *((name, *_SPAN) for name in spans.split())], align=True)


# A layer that is not linear has the addresses of its kernels in `forward`, `backward`, `finish` and `loss`.
# y has `repeats` rows for each observation, and x `x_repeats`. `relative`: the rows of x are differences from row 0.
# `unrectified`: x needs a gradient even where it is 0. `other` is a second input, in rows `other_pitch` apart, each
# part of which serves `spread` parts of x. But a norm keeps its normalised values there, with each row's inverse
# deviation in `d_other`. A linear layer lists its outputs there, first the `live` ones that have a gradient, then where
# their weights start, and then where they start in the padded copy of one STRIP that follows.
# The kernels' modules explain the other fields.
LAYER = _record(
    "is_linear forward backward finish loss inputs outputs repeats x_repeats has_relu relative unrectified "
    "other_pitch spread atoms live",
    "eps share",
    "weight bias d_weight d_bias x y dx dy other d_other places packed packed_back points policy "
    "times cells cells_before d_cells squashed "
    "weight_sigma bias_sigma d_weight_sigma d_bias_sigma noisy_weight noisy_bias",
)
# A site is a place in an image or a feature map. `fan` lists the output sites and taps that each input site feeds.
# `sites` has a row's count of sites that differ from the background, and then those sites.
# `live_inputs` and `live_outputs` list the channels that are in use. The last convolution may write to `flat`.
# The first reads a pixel as (byte - `centre`) * `scale` into `pixels`. There an output site's inputs lie at its entry
# in `corners` plus each of the `offsets`, and meet the `packed` weights at the `packed_rows`. If it pads, they lie in a
# second copy of the image, which is `padded_size` long and has its `lines` at these places.
# The PARTS have equal shares of `sums`, `links`, `pixels`, `d_packed`, `d_shared` and the lists of channels.
CONV = _record(
    "in_channels out_channels in_sites out_sites taps tap_size fan_pitch site_step channel_step flat_pitch "
    "padded_size reads_floats",
    "scale",
    "weight bias d_weight d_bias packed reverse d_packed y dy d_shared background sites touched fan links flat d_flat "
    "offsets packed_rows live_inputs live_outputs pixels centre corners site_rows lines sums",
)
PIECE = _record("is_first", "squared_norm", "value gradient mean square step")  # of a parameter

# A thread's place in a team: the team's counters, and its rank. Row 0 is shared, and then each thread has its own.
Member = tuple[np.ndarray, int]
MAX_THREADS, COUNTERS = PARTS, 16
ISSUED, DONE = 0, 8  # a cache line apart


def padded(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


class AdamSettings(NamedTuple):
    rate: float
    beta1: float
    beta2: float
    eps: float
    l2: float  # Adam's weight decay, which joins the gradient
    decay: float  # AdamW's


class FusedBatch(NamedTuple):
    """The rows of one or more updates. Observations are flat: bytes if they are images, and otherwise floats."""

    obs: np.ndarray
    next_obs: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray  # 0 after a terminal state
    weights: np.ndarray  # one for each row, or for each row and head of an ensemble, or none
    next_illegal: np.ndarray  # [rows, actions], or empty
    illegal: np.ndarray
    demonstrated: np.ndarray  # a flag for each row, or empty
    priorities: np.ndarray  # to be filled
    totals: np.ndarray  # to be added to: each update's loss, mean max Q and mean absolute TD error
    choices: np.ndarray = np.zeros((0, 0), np.int64)  # with branches, [rows, branches] in place of `actions`
    bounds: np.ndarray = np.zeros(0, np.int64)  # and the outputs at which the branches begin and end


class FusedRule(NamedTuple):
    """The settings of the fused step, as plain numbers."""

    double: bool
    huber_delta: float  # 0 for the squared error
    max_norm: float
    conservative: float
    imitation: float
    margin: float
    weight_decay: float = 0.0
    mean: float = 0.0  # with `deviation`, the units of the outputs
    deviation: float = 1.0
    tau: float = 0.0  # with `alpha` and `clip`, the settings of `munchausen`. 0 turns it off.
    alpha: float = 0.0
    clip: float = 0.0
    has_chosen: bool = False  # whether the pass for `double` was made beforehand, and its Q-values are in place
