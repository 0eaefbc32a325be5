from functools import cache
from itertools import combinations

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import SnapshotCallback
from tests.callbacks.test_snapshots import SavingEnv, interrupt
from tests.helpers import small_model, weights

pytestmark = pytest.mark.filterwarnings("error:This resume is not exact")

SPACE = spaces.Box(0, 255, (2, 16, 16), np.uint8)
FRAMES = np.random.default_rng(0).integers(256, size=(3, *SPACE.shape), dtype=np.uint8)
SMALL = {"kind": "nature", "convs": [[4, 4, 4]]}
BASE = {
    "torso": SMALL,
    "precision": "fp32",
    "policy_kwargs": {"net_arch": [16]},
    "learning_rate": 0.003,
    "buffer_size": 20,
}
OPTIONS = {
    "one step": {"n_steps": 1},
    "no double": {"double": False},
    "no dueling": {"dueling": False},
    "bf16": {"precision": "bf16"},
    "centred": {"downscale": 2, "center_frames": True},
    "prioritized": {"prioritized": True},
    "noisy": {"noisy": True},
    "munchausen": {"munchausen": True},
    "augment": {"augment": True},
    "c51": {"head": "c51"},
    "qr": {"head": {"kind": "qr", "quantiles": 5}},
    "iqn": {"head": "iqn"},
    "layer norm": {"torso": SMALL | {"norm": "layer", "activation": "prelu", "init": "orthogonal"}},
    "spectral impala": {"torso": {"kind": "impala", "width": 0.1, "norm": "spectral"}},
    "ensemble": {"ensemble": {"heads": 3, "prior_scale": 0.1}},  # a larger one decides most choices
    "counts": {"bonus": "counts"},
    "e_values": {"bonus": "e_values"},
    "lll": {"exploration": {"kind": "lll", "temperature": 100, "final_temperature": 50}},  # enough to outweigh Q
    "averaged": {"average_weights": 3},
    "clipped": {"reward_scale": 2, "reward_clip": 1},
}
MIX_SIZE = 7


class FewFramesEnv(SavingEnv):
    """Its frames repeat, which gives LLL something to steer by."""

    def __init__(self):
        super().__init__(SPACE, spaces.Discrete(5))

    def _observe(self):
        return FRAMES[self.np_random.integers(len(FRAMES))]


def pairs_of(names):
    return {frozenset(pair) for pair in combinations(names, 2)}


def covering_mixes(pairs):
    """A few larger mixes, chosen greedily, that between them hold every one of `pairs`."""
    allowed = set(map(frozenset, pairs))
    left = set(allowed)
    for pair in pairs:
        if frozenset(pair) not in left:
            continue
        mix = list(pair)
        while len(mix) < MIX_SIZE:
            fitting = [name for name in OPTIONS if name not in mix and pairs_of([*mix, name]) <= allowed]
            mix.append(max(fitting, key=lambda name: len(pairs_of([*mix, name]) & left)))
        left -= pairs_of(mix)
        yield mix


PAIRS = [(a, b) for a, b in combinations(OPTIONS, 2) if not OPTIONS[a].keys() & OPTIONS[b].keys()]
MIXES = list(covering_mixes(PAIRS))


def build(*names, **changes):
    settings = BASE | {key: value for name in names for key, value in OPTIONS[name].items()} | changes
    return small_model(SPACE, env=make_vec_env(FewFramesEnv, 2), **settings)


def learnt_q_values(*names, **changes):
    """They have one shape under every option, and equal bits where an option is ignored."""
    # With any epsilon, LLL would differ just by switching that off.
    model = build(*names, epsilon=0, learning_starts=8, train_freq=2, target_update_interval=1000, **changes)
    # Double targets matter only where the two networks disagree.
    generator = th.Generator().manual_seed(0)
    for parameter in model.q_net_target.parameters():
        parameter.data.add_(th.randn(parameter.shape, generator=generator), alpha=0.2)
    untrained = model.q_values(FRAMES)
    trained = model.learn(28).q_values(FRAMES)
    assert np.isfinite(trained).all()
    assert not np.array_equal(trained, untrained)
    return trained


known_q_values = cache(learnt_q_values)


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_changes_what_is_learnt_and_a_repeat_does_not(name):
    assert not np.array_equal(known_q_values(name), known_q_values())
    assert np.array_equal(known_q_values(name), learnt_q_values(name))


@pytest.mark.parametrize(("name", "key"), [(name, key) for name in ("centred", "clipped") for key in OPTIONS[name]])
def test_each_half_of_a_twofold_option_counts(name, key):
    assert not np.array_equal(known_q_values(name), learnt_q_values(**{key: OPTIONS[name][key]}))


@pytest.mark.parametrize("pair", PAIRS, ids=" + ".join)
def test_each_option_of_a_pair_changes_what_is_learnt(pair):
    together = learnt_q_values(*pair)
    for kept, dropped in (pair, pair[::-1]):
        assert not np.array_equal(together, known_q_values(kept)), f"{dropped} has no effect beside {kept}"


@pytest.mark.parametrize("mix", MIXES, ids=" + ".join)
def test_a_mix_trains_resumes_saves_and_loads(mix, tmp_path):
    whole = build(*mix)
    before = weights(whole)
    assert not th.equal(weights(whole.learn(40)), before)

    interrupt(build(*mix), tmp_path, 40, 22)
    resumed = build(*mix)
    resumed.set_random_seed(99)
    assert th.equal(weights(resumed.learn(40, SnapshotCallback(tmp_path, resume=True))), weights(whole))

    whole.save(tmp_path / "model")
    whole.save_weights(tmp_path / "weights")
    fresh = build(*mix)
    fresh.load_weights(tmp_path / "weights")
    for loaded in (NDQN.load(tmp_path / "model"), fresh):
        assert np.array_equal(loaded.q_values(FRAMES), whole.q_values(FRAMES))
