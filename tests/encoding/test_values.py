"""Values come back from a zip with their types, from our JSON and from SB3's pickles alike."""

import enum
import json
import pickle
import zipfile
from collections import OrderedDict, deque
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from rl_zoo3.utils import SimpleLinearSchedule
from stable_baselines3 import DQN
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule

from sb3_ndqn import NDQN
from tests.helpers import small_model
from tests.saved_files import pickled, with_data


class Colour(enum.Enum):
    RED = 1


class Pair(NamedTuple):
    left: int
    right: tuple


@dataclass
class Note:
    text: str


PLAIN = {
    "nested": {"a": [1, (2.5, None)], 3: {(4, 5): b"\x00\xff"}, ":tuple:": [True]},
    "numbers": [float("inf"), 2**80, np.float64(0.1), np.float32(2), np.int64(-3), np.bool_(True), np.str_("é")],
    "arrays": [np.arange(24, dtype=">i2").reshape(2, 3, 4).transpose(1, 2, 0), np.zeros((0, 2)), np.array(1.5)],
    "by_column": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "collections": [deque([{"r": 1.0}], 5), deque(), {1, 2}, frozenset("a"), OrderedDict(b=1, a=2)],
    "members": [Colour.RED, Pair(1, (2,))],
    "of_torch": [th.arange(6).reshape(2, 3).T, th.device("cpu"), th.float16, th.nn.Tanh],
    "types": [np.dtype("u1"), np.float32, Path("a/b")],
    "spaces": spaces.Dict(a=spaces.Box(-1, np.array([1.0, 2.0]), dtype=float), b=spaces.Discrete(3, start=-1)),
}


def assert_same(new, old):
    assert type(new) is type(old)
    if isinstance(old, np.ndarray | th.Tensor):
        assert (new.dtype, new.shape, new.tolist()) == (old.dtype, old.shape, old.tolist())
    elif isinstance(old, dict):
        assert_same(list(new.items()), list(old.items()))
    elif isinstance(old, list | tuple | deque):
        assert getattr(new, "maxlen", None) == getattr(old, "maxlen", None)
        for pair in zip(new, old, strict=True):
            assert_same(*pair)
    else:
        assert new == old


def has_pickle(path):
    return b'":serialized:": "gA' in zipfile.ZipFile(path).read("data")


@pytest.mark.parametrize("algorithm", [NDQN, DQN])
def test_attributes_come_back_exactly(algorithm, tmp_path):
    model, rng = small_model(algorithm=algorithm), np.random.default_rng(5)
    vars(model).update(PLAIN, rng=rng)
    model.save(path := tmp_path / "model.zip")
    assert has_pickle(path) == (algorithm is DQN)
    loaded = NDQN.load(path)
    assert_same({key: getattr(loaded, key) for key in PLAIN}, PLAIN)
    assert loaded.rng.random() == rng.random() and loaded.by_column.flags.writeable


@pytest.mark.parametrize("algorithm", [NDQN, DQN])
@pytest.mark.parametrize("rate", [FloatSchedule(LinearSchedule(0.3, 0.1, 1)), SimpleLinearSchedule(0.4)], ids=str)
def test_the_schedules_of_sb3_and_the_zoo_need_no_trust(algorithm, rate, tmp_path):
    small_model(algorithm=algorithm, learning_rate=rate).save(path := tmp_path / "model.zip")
    assert NDQN.load(path).lr_schedule(0.5) == pytest.approx(0.2)
    assert has_pickle(path) == (algorithm is DQN)


def test_a_trained_auto_model_holds_no_pickle(tmp_path):
    NDQN("auto", "FrozenLake-v1", bonus="counts", backend="torch").learn(8).save(path := tmp_path / "model.zip")
    assert not has_pickle(path)
    assert json.loads(zipfile.ZipFile(path).read("data"))["_ndqn_format"] == 2


@pytest.mark.parametrize(("value", "needs_pickle"), [(Note("a"), True), (Fraction(1, 3), True), (print, False)])
def test_other_objects_need_trust_or_a_stand_in(value, needs_pickle, tmp_path):
    model = small_model()
    model.extra = [value]
    model.save(path := tmp_path / "model.zip")
    assert has_pickle(path) == needs_pickle
    with pytest.raises(ValueError, match=r"(Note|Fraction|print), .*custom_objects=\{'extra': .*trust=True"):
        NDQN.load(path)
    assert NDQN.load(path, trust=True).extra == [value]
    assert NDQN.load(path, custom_objects={"extra": 1}).extra == 1


def test_a_list_that_holds_itself_is_kept_and_an_endless_pickle_refused(tmp_path):
    model, doubled = small_model(), []
    model.extra = []
    model.extra.append(model.extra)
    model.save(path := tmp_path / "model.zip")
    loop = NDQN.load(path, trust=True).extra
    assert loop[0] is loop
    for _ in range(60):
        doubled = [doubled, doubled]
    for given in (path, with_data(path, extra=pickled(pickle.dumps(doubled)))):
        with pytest.raises(ValueError, match="its extra"):
            NDQN.load(given)
