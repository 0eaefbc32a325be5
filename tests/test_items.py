"""Tables with a row for each item, and boards."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ndqn import NDQN
from sb3_ndqn.envs import PlainSpaces
from sb3_ndqn.networks.board import Planes
from sb3_ndqn.spaces.tables import Tables, tables_in
from tests.helpers import QUICK, NoiseEnv, weights


def table(rows, columns=3):
    return spaces.Box(-1, 1, (rows, columns))


def shop(rows):
    """Two parts of one table, a mask with two extra actions, another table, and global features."""
    parts = {"jobs": table(rows), "due": spaces.Box(0, 9, (rows,)), "action_mask": spaces.Box(1, 1, (rows + 2,))}
    return spaces.Dict(parts | {"machines": table(4, 2), "clock": spaces.Box(0, 99, (1,)), "day": spaces.Discrete(3)})


class Noise(NoiseEnv):
    def step(self, action):
        assert self.action_space.contains(action)
        return super().step(0)


class Largest(gym.Env):
    """Pays the first column of the row that is picked."""

    def __init__(self, rows):
        self.observation_space, self.action_space = table(rows), spaces.Discrete(rows)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.table = self.np_random.uniform(-1, 1, self.observation_space.shape).astype(np.float32)
        return self.table, {}

    def step(self, action):
        return self.table, float(self.table[action, 0]), True, False, {}


CASES = {
    "picked": ("items", table(9), spaces.Discrete(9)),
    "in a dict": ("items", shop(9), spaces.Discrete(11)),
    "pooled": ("items", table(30), spaces.Discrete(3)),
    "a part for each row": ("items", table(9), spaces.MultiDiscrete([3] * 9)),
    "flags": (
        "board",
        spaces.Dict(board=spaces.Box(0, 1, (6, 7, 2), np.int8), action_mask=spaces.Box(1, 1, (3,))),
        None,
    ),
    "codes": ("board", spaces.Box(-1, 2, (4, 5), np.int8), None),
    "measurements": ("board", spaces.Box(0, 500, (2, 5, 5)), None),
}


def trained(case, backend="torch", steps=30):
    torso, *both = CASES[case]
    calm = {"optimizer_kwargs": {"eps": 1e-3}}  # or Adam would blow up the rounding of tiny gradients
    model = NDQN("auto", Noise(*both), torso=torso, backend=backend, train_freq=4, policy_kwargs=calm, **QUICK)
    return model.learn(steps)


def batch_of(space, count=4):
    space.seed(0)
    return gym.vector.utils.batch_space(space, count).sample()


def test_the_roles_of_a_dicts_parts():
    assert tables_in(shop(9), spaces.Discrete(11)) == Tables(("due", "jobs", "action_mask"), ("machines",), 9, 2)
    assert tables_in(shop(9), spaces.Discrete(30)) == Tables(pooled=("jobs", "machines"))
    vectors = spaces.Dict(weights=spaces.Box(0, 1, (9,)), values=spaces.Box(0, 1, (9,)), room=spaces.Box(0, 1, (1,)))
    assert tables_in(vectors, spaces.Discrete(9)) == Tables(("weights", "values"), (), 9)


@pytest.mark.parametrize(
    ("space", "actions", "options", "expected"),
    [
        (table(9), 9, {}, "items"),
        (shop(9), 11, {}, "items"),
        (table(9), 9, {"head": "qr"}, "mlp"),
        (table(4, 8), 4, {}, "mlp"),  # four stacked frames
        (table(9, 9), 9, {}, "mlp"),  # a board
        (table(30), 3, {}, "mlp"),  # a window of prices
        (spaces.Box(0, 1, (10, 10, 4), bool), 3, {}, "mlp"),
        (spaces.Box(0, 1, (3, 3, 2), np.int8), 9, {}, "mlp"),
    ],
)
def test_auto_follows_the_shape(space, actions, options, expected):
    assert NDQN("auto", Noise(space, spaces.Discrete(actions)), **options).torso["kind"] == expected


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_train_as_torch_does_and_the_model_loads(case, tmp_path):
    native, reference = trained(case, "native"), trained(case)
    obs = batch_of(CASES[case][1])
    assert native.q_values(obs) == pytest.approx(reference.q_values(obs), abs=1e-4)
    native.save(tmp_path / "model")
    assert th.equal(weights(NDQN.load(tmp_path / "model")), weights(native))


def test_shuffling_the_rows_shuffles_the_values():
    model, obs, order = trained("in a dict"), batch_of(shop(9)), np.random.default_rng(0).permutation(9)
    shuffled = obs | {
        "jobs": obs["jobs"][:, order],
        "due": obs["due"][:, order],
        "machines": obs["machines"][:, ::-1].copy(),
    }
    q_values = model.q_values(obs)
    assert model.q_values(shuffled) == pytest.approx(q_values[:, [*order, 9, 10]], abs=1e-4)
    assert q_values.std(axis=1).min() > 1e-3


def test_rows_of_zeros_are_no_part_of_the_summary():
    model, obs = trained("pooled"), batch_of(table(5))
    assert model.q_values(np.pad(obs, ((0, 0), (0, 25), (0, 0)))) == pytest.approx(model.q_values(obs), abs=1e-5)


def test_a_model_trained_on_10_rows_plays_200(tmp_path):
    model = NDQN("auto", Largest(10), seed=0, train_freq=32, gradient_steps=12).learn(1500)
    tables = batch_of(table(200), 20)
    actions, _ = model.predict(tables, deterministic=True)
    assert tables[np.arange(20), actions, 0].mean() > 0.8
    assert model.predict(tables[0], action_masks=np.arange(200) == 150)[0] == 150
    model.save(tmp_path / "model")
    larger = NDQN.load(tmp_path / "model", Largest(200), torso="items")
    assert larger.q_values(tables) == pytest.approx(model.q_values(tables), abs=1e-5)
    assert larger.learn(8).action_space == spaces.Discrete(200)


def test_the_parts_of_a_longer_table_must_agree():
    model, obs = trained("in a dict"), batch_of(shop(20))
    assert model.q_values(obs).shape == (4, 22)
    with pytest.raises(ValueError, match="'jobs' must have the length 9"):
        model.predict(obs | {"due": obs["due"][:, :9], "jobs": obs["jobs"][:, :12]})


def test_a_sequence_is_a_table_of_a_stated_length(tmp_path):
    class Queue(Noise):
        def _observe(self):
            return tuple(np.zeros((self.np_random.integers(4), 2), np.float32))

    env = Queue(spaces.Sequence(spaces.Box(0, 1, (2,))))
    with pytest.raises(ValueError, match="max_rows=100"):
        NDQN("auto", env)
    NDQN("auto", PlainSpaces(env, max_rows=4), **QUICK).learn(20).save(tmp_path / "model")
    model = NDQN.load(tmp_path / "model")
    assert model.torso["kind"] == "items"
    assert model.training_run.record.as_the_model_takes(([0, 0], [1, 2]))["obs"][:3].tolist() == [
        [0, 0, 1],
        [1, 2, 1],
        [0, 0, 0],
    ]
    assert model.q_values(([0, 1], [1, 0])) == pytest.approx(model.q_values(([1, 0], [0, 1])), abs=1e-6)
    with pytest.raises(ValueError, match="5 items, and max_rows is 4"):
        model.predict(([0, 1],) * 5)


@pytest.mark.parametrize(
    ("options", "space", "message"),
    [
        ({"torso": "items"}, spaces.Box(0, 1, (9,)), "needs a table"),
        ({"torso": "items", "noisy": True}, table(3), "Leave noisy out"),
        ({"torso": "items", "cell_codes": True}, table(3), "prepares its own inputs"),
        ({"torso": "board"}, spaces.Box(0, 1, (9,)), "needs a grid"),
        ({"torso": {"kind": "board", "convs": [[4, 3, 1], [4, 5, 1]]}}, table(3), "too small"),
    ],
)
def test_what_a_torso_cannot_read_is_refused(options, space, message):
    with pytest.raises(ValueError, match=message):
        NDQN("auto", Noise(space), **options)


def test_each_code_of_a_board_gets_a_plane():
    planes, board = Planes(spaces.Box(-1, 1, (2, 3), np.int8), is_scaled=True), np.int8([[[-1, 0, 1], [1, 1, 0]]])
    expected = [[[[0, 1, 0], [0, 0, 1]], [[0, 0, 1], [1, 1, 0]]]]
    assert planes(th.from_numpy(board)).tolist() == expected
    assert planes.in_numpy(board.reshape(1, -1)).tolist() == np.reshape(expected, (1, -1)).tolist()
