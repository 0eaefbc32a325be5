import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ndqn import NDQN, Agent
from sb3_ndqn.cli import main
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.layout import Layout
from tests.helpers import MIXED, QUICK, VECTOR, NoiseEnv, enjoy, ndqn

pytestmark = pytest.mark.filterwarnings("ignore:NDQN cannot read text")
SMALL = QUICK | {"backend": "torch", "policy_kwargs": {"net_arch": [8]}}
DAY, SCALAR = spaces.Discrete(3, start=-1), spaces.Box(1, 2, (), np.float32)
BOARD = spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]])
NESTED = spaces.Dict(
    {"arm": spaces.Tuple((VECTOR, spaces.Dict({"day": DAY}))), "board": BOARD, "note": spaces.Text(4), "type": SCALAR}
)
EITHER = spaces.OneOf((SCALAR, spaces.Tuple((DAY, VECTOR))))
SPACES = [DAY, SCALAR, BOARD, NESTED, EITHER, spaces.Dict({"day": DAY}), spaces.MultiBinary([2, 3, 2])]
gym.register("Nested-v0", lambda: NoiseEnv(NESTED), disable_env_checker=True)


def listed(obs):
    return {key: part.tolist() for key, part in obs.items()}


def test_a_nested_observation_worked_by_hand():
    with pytest.warns(UserWarning, match="leaves out the observation's 'note'"):
        layout, space = Layout.of(NESTED)
    obs = {"arm": ([0, 1, 0], {"day": -1}), "board": [[2, 0], [-1, 6]], "note": "hi", "type": 1.5}
    expected = {"arm/0": [0, 1, 0], "arm/1/day": 0, "board_": [1, 0, 1, 1], "type_": [1.5]}
    assert listed(layout(obs)) == listed(layout(layout(obs))) == expected
    assert (space["board_"], space["arm/1/day"]) == (spaces.MultiDiscrete([2, 3, 4, 2]), spaces.Discrete(3))
    assert listed(Layout(json.loads(json.dumps(layout.data)))([obs, obs])) == {k: [v, v] for k, v in expected.items()}


def test_one_of_has_zeros_for_the_other_alternatives():
    layout, space = Layout.of(EITHER)
    batch = layout(((0, 1.5), (1, (1, [1, 1, 1]))))
    assert listed(batch) == {"0": [[1.5], [0]], "1/0": [0, 2], "1/1": [[0, 0, 0], [1, 1, 1]], "choice": [0, 1]}
    assert space["0"].low == 0


@pytest.mark.parametrize("space", [VECTOR, MIXED, spaces.MultiDiscrete([2, 3]), spaces.MultiBinary([2, 2])])
def test_a_space_that_sb3_takes_is_left_alone(space):
    layout, same = Layout.of(space)
    assert layout is None and same is space


@pytest.mark.parametrize("space", SPACES, ids=range(len(SPACES)))
def test_a_loaded_model_values_raw_observations_as_training_saw_them(space, tmp_path):
    model = NDQN("MlpPolicy", gym.vector.SyncVectorEnv([lambda: NoiseEnv(space)] * 2), **SMALL).learn(24)
    model.save(tmp_path / "model")
    loaded, raw = NDQN.load(tmp_path / "model"), NoiseEnv(space).reset(seed=5)[0]
    env = NDQN.load(tmp_path / "model", NoiseEnv(space)).learn(12).env
    env.seed(5)
    assert loaded.q_values(raw) == pytest.approx(model.q_values(env.reset())[0])
    assert loaded.predict(raw)[0].shape == ()
    columns = gym.vector.SyncVectorEnv([lambda: NoiseEnv(space)] * 2).reset(seed=4)[0]
    assert loaded.q_values(columns)[1] == pytest.approx(loaded.q_values(raw), abs=1e-6)


def test_blackjack_on_sb3s_own_vector_envs():
    evaluation = EvalCallback(make_vec_env("Blackjack-v1"), eval_freq=8, verbose=0)
    with pytest.warns(UserWarning, match="not of the same type"):
        model = NDQN("MultiInputPolicy", make_vec_env("Blackjack-v1", 2), **SMALL).learn(24, evaluation)
    assert abs(evaluation.last_mean_reward) <= 1 and abs(evaluate_policy(model, model.make_env(), 3)[0]) <= 1
    hands = [(14, 10, 0), (20, 2, 1), (5, 5, 0)]
    each = np.stack([model.q_values(hand) for hand in hands])
    for batch in (hands, np.array(hands), tuple(np.array(hands).T)):
        assert model.q_values(batch) == pytest.approx(each, abs=1e-6)
    assert Agent(model).act(hands[0]) == each[0].argmax()
    with pytest.raises(ValueError, match=r"a tuple of 3.*\(observation, info\)"):
        model.predict(gym.make("Blackjack-v1").reset())


@pytest.mark.parametrize(
    ("obs", "expected"), [(2, "from -1 to 1. Got"), ([[0]], r"shape \(\)"), ({"day": 0}, r"numbers of shape")]
)
def test_a_wrong_observation_is_refused_in_the_envs_terms(obs, expected):
    with pytest.raises(ValueError, match=expected):
        Layout.of(DAY)[0](obs)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Dict({"cars": spaces.Sequence(VECTOR)}), "Sequence space under 'cars'"),
        (spaces.Graph(VECTOR, None), "fixed size"),
        (spaces.Text(3), "no numbers"),
    ],
)
def test_a_space_without_a_fixed_size_is_refused(space, expected):
    with pytest.raises(ValueError, match=expected):
        NDQN("auto", NoiseEnv(space))


def test_the_zoo_its_tools_and_onnx_take_nested_observations(zoo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    logs = zoo(
        "-n",
        32,
        "--eval-freq",
        16,
        "-params",
        "learning_starts:24",
        "n_envs:2",
        "policy:'MlpPolicy'",
        "backend:'torch'",
        env="Nested-v0",
    )
    assert "Mean reward" in enjoy("--algo", "ndqn", "--env", "Nested-v0", "-f", logs.parent, "-n", 8)
    run = logs / "Nested-v0_1"
    assert "over 2 games" in ndqn("eval", run, "--episodes", 2)
    with zipfile.ZipFile(run / "Nested-v0.zip") as archive:
        assert json.loads(archive.read("data"))["_parts"]["record"]["layout_data"]["kind"] == "dict"

    ndqn("export", run, "--onnx", tmp_path / "model.onnx")
    agent, obs = Agent(run), NoiseEnv(NESTED).reset(seed=1)[0]
    fields = {"arm/0": obs["arm"][0], "arm/1/day": obs["arm"][1]["day"], "board": obs["board"], "type": obs["type"]}
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    q_values, action = session.run(None, {name: np.asarray(part)[None] for name, part in fields.items()})
    assert q_values[0] == pytest.approx(agent.model.q_values(obs), abs=1e-5) and action[0] == agent.act(obs)


ORDERS = spaces.Dict({"lots": DAY, "where": spaces.Tuple((spaces.MultiBinary(2), spaces.Discrete(2)))})


class Ordering(NoiseEnv):
    def __init__(self):
        super().__init__(VECTOR, ORDERS)

    def step(self, action):
        assert action in ORDERS
        return super().step(0)


@pytest.mark.parametrize("make", [Ordering, lambda: gym.vector.SyncVectorEnv([Ordering] * 2)])
def test_tuple_and_dict_actions(make):
    actions = Actions(ORDERS)
    np.testing.assert_equal(actions.decode(np.array([13]))[0], {"lots": 0, "where": ([1, 0], 1)})  # 13 = 8 + 4 + 1
    assert actions.encode(actions.decode(np.arange(24))).tolist() == list(range(24))
    model = NDQN("MlpPolicy", make(), **SMALL).learn(24)
    assert model.predict(VECTOR.sample())[0] in ORDERS and Agent(model, env=Ordering()).act(VECTOR.sample()) in ORDERS
    only = ([0, 0, 1], [0, 1], [1, 0], [1, 0])
    np.testing.assert_equal(model.predict(VECTOR.sample(), action_masks=only)[0], {"lots": 1, "where": ([1, 0], 0)})


def test_a_list_of_lists_has_a_row_for_each_observation():
    layout, _ = Layout.of(spaces.Tuple([spaces.Discrete(5)] * 2))
    assert [part.tolist() for part in layout([[1, 2], [3, 4]]).values()] == [[1, 3], [2, 4]]


def test_a_mask_in_several_arrays_is_refused():
    space = spaces.Dict(x=VECTOR, action_mask=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(1)]))
    gym.register("HiddenMask-v0", lambda: NoiseEnv(space), disable_env_checker=True)
    with pytest.raises(ValueError, match=r"'action_mask/0', 'action_mask/1'.* as one array"):
        NDQN("MlpPolicy", NoiseEnv(space), **SMALL).learn(1)
    result = CliRunner().invoke(main, ["check", "HiddenMask-v0"])
    del gym.registry["HiddenMask-v0"]
    assert result.exit_code == 1 and "Give the mask as one array" in " ".join(result.output.split())
