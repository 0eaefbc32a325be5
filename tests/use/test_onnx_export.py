import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn import NDQN
from sb3_ndqn.use import onnx_export
from tests.helpers import IMAGE, MIXED, NoiseEnv, ndqn, small_model
from tests.masked_envs import KeyMaskEnv

# An export takes seconds, so each checks several things.
POOLED = {"kind": "impala", "width": 0.1, "pool": 6}
OBLONG = spaces.Box(0, 255, (1, 84, 36), np.uint8)  # the pooling gets 11 rows and 5 columns, and makes 6 of each


def exported(model, tmp_path):
    model.save(tmp_path / "model")
    ndqn("export", tmp_path / "model.zip", "--onnx", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    return lambda inputs: session.run(["q_values", "action"], inputs if isinstance(inputs, dict) else {"obs": inputs})


@pytest.mark.parametrize(
    ("space", "actions", "options"),
    [
        (IMAGE, spaces.Discrete(3, start=-1), {"torso": "compact", "downscale": 2, "center_frames": True}),
        (MIXED, spaces.Discrete(3), {"head": "c51", "noisy": True, "average_weights": 9}),
        (OBLONG, spaces.MultiDiscrete([2, 3]), {"head": "qr", "dueling": False, "torso": POOLED}),
        (spaces.Discrete(5), spaces.Discrete(4), {"head": "iqn", "ensemble": {"shared": False, "prior_scale": 1}}),
    ],
    ids=["scalar", "c51", "qr and adaptive pooling", "iqn"],
)
def test_the_file_gives_the_models_answers(space, actions, options, tmp_path):
    model = small_model(space, env=make_vec_env(lambda: NoiseEnv(space, actions), 5), **options)
    if isinstance(actions, spaces.Discrete):
        model.learn(20)
    obs = model.env.reset()
    run = exported(model, tmp_path)
    q_values, chosen = run(obs)
    assert q_values == pytest.approx(model.q_values(obs), abs=1e-4)
    assert np.array_equal(chosen, model.predict(obs, deterministic=True)[0])
    if isinstance(space, spaces.Discrete):
        assert run(np.int64([5, -1]))[1].tolist() == [-1, -1]
    elif space is MIXED:
        obs["vector"][:2, 0] = np.nan, 3e38
        q_values, marked = run(obs)
        assert marked.tolist() == [-1, -1, *chosen[2:]] and np.isnan(q_values[:2]).all()


def test_scales_and_grids_are_inside_and_a_memory_is_passed_along(tmp_path):
    space = spaces.Dict(state=spaces.Box(900, 1000, (2,)), grid=spaces.Box(0, 3, (2, 2), np.int8))
    model = NDQN("auto", make_vec_env(lambda: NoiseEnv(space), 2), recurrent={"size": 4}, learning_starts=8).learn(32)
    exported(model, tmp_path)
    session, obs = onnxruntime.InferenceSession(tmp_path / "model.onnx"), model.env.reset()
    inputs, own_state = {"obs_state": obs["state"], "grid": obs["grid"], "state": np.zeros((2, 8), np.float32)}, None
    for _ in range(2):
        q_values, inputs["state"] = session.run(["q_values", "next_state"], inputs)
        assert q_values == pytest.approx(model.q_values(obs, own_state), abs=1e-3)
        _, own_state = model.predict(obs, own_state)


def test_normalisation_is_inside_and_the_mask_of_a_method_is_an_input(lone_zip, tmp_path):
    settings = ("-params", "normalize:True", "frame_stack:2", "learning_starts:0")
    model = NDQN.load(lone_zip(*settings, env="MethodMask-v0", steps=16))
    env = model.make_env(20, seed=0)
    obs = env.reset()
    first = env.get_original_obs()
    obs, _, dones, _ = env.step(model.predict(obs)[0])
    raw, masks = np.concatenate([first, env.get_original_obs()], axis=1), np.array(env.get_attr("mask"))
    q_values, chosen = exported(model, tmp_path)({"obs": raw[~dones], "action_mask": masks[~dones]})
    assert q_values == pytest.approx(model.q_values(obs)[~dones], abs=1e-4)
    assert np.array_equal(chosen, model.predict(obs, deterministic=True, action_masks=masks)[0][~dones])


def test_the_action_obeys_an_observed_mask_and_a_file_that_disagrees_is_not_written(tmp_path, monkeypatch):
    programs, export = [], th.onnx.export

    def export_once(*args, **kwargs):
        programs.append(programs[0] if programs else export(*args, **kwargs))
        return programs[0]

    monkeypatch.setattr(th.onnx, "export", export_once)
    env = make_vec_env(KeyMaskEnv, 16)
    model, obs = small_model(env.observation_space, env=env), env.reset()
    run = exported(model, tmp_path)
    assert np.array_equal(run(obs)[1], model.predict(obs, deterministic=True)[0])
    assert set(run(obs | {"action_mask": 0 * obs["action_mask"]})[1]) == {-3}  # -1 and -2 are actions

    (folder := tmp_path / "other").mkdir()
    with pytest.raises(ValueError, match="disagrees"):
        onnx_export.export_onnx(small_model(env.observation_space, env=env, seed=1), folder / "model.onnx")
    assert not any(folder.iterdir())


def test_rows_branches_and_real_numbers_are_inside(tmp_path):
    space = spaces.Dict(table=spaces.Box(900, 1000, (9, 2)), action_mask=spaces.MultiBinary(27))
    env = NoiseEnv(space, spaces.Box(-1, 2, (9,)))
    model = NDQN("auto", env, bins=3)
    obs = {
        "table": np.float32(np.random.default_rng(0).uniform(900, 1000, (3, 9, 2))),
        "action_mask": np.ones((3, 27), np.int8),
    }
    model.q_net.inputs.fit(obs)
    obs["action_mask"][0, :2] = obs["action_mask"][2, :3] = 0
    _, actions = exported(model, tmp_path)(obs)
    expected, _ = model.predict({key: part[:2] for key, part in obs.items()}, deterministic=True)
    assert model.torso["kind"] == "items" and actions[0, 0] == 2
    assert np.array_equal(actions[:2], expected) and np.isnan(actions[2]).all()
