import json
import random
import sys
import tracemalloc
import zipfile
from collections import OrderedDict
from contextlib import contextmanager
from types import ModuleType

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.save_util import load_from_zip_file, save_to_zip_file

from sb3_ndqn import NDQN
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from tests.helpers import IMAGE, MIXED, VECTOR, NoiseEnv, small_model, weights
from tests.saved_files import data_of, with_members


@pytest.fixture
def saved(tmp_path):
    small_model().learn(20).save(tmp_path / "model")
    return tmp_path / "model.zip"


@pytest.mark.parametrize(("space", "n_steps"), [(VECTOR, 1), (VECTOR, 2), (IMAGE, 1), (MIXED, 1)])
def test_a_dqn_zip_gives_the_same_q_values_and_trains_on(space, n_steps, tmp_path):
    theirs = small_model(space, DQN, n_steps=n_steps).learn(20)
    theirs.save(tmp_path / "dqn")
    ours, obs = NDQN.load(tmp_path / "dqn", env=NoiseEnv(space)), space.sample()
    expected = theirs.q_net(theirs.policy.obs_to_tensor(obs)[0])[0].detach()
    np.testing.assert_allclose(ours.q_values(obs), expected, atol=1e-6)
    assert (ours.n_steps, ours.double, ours.dueling) == (n_steps, False, False)
    assert type(ours.replay_buffer) is CompressedReplayBuffer
    assert ours.policy.optimizer.param_groups[0]["fused"]
    ours.learn(20).save(tmp_path / "ndqn")
    assert np.array_equal(NDQN.load(tmp_path / "ndqn").q_values(obs), ours.q_values(obs))


def test_loading_allocates_no_replay(tmp_path):
    small_model(buffer_size=10**7).save(tmp_path / "model")
    tracemalloc.start()
    NDQN.load(tmp_path / "model")
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 10**6


def test_a_model_loads_as_the_zoos_tools_load_it(saved):
    assert NDQN.load(saved, custom_objects={"learning_rate": 0.0}, buffer_size=1, seed=3).learning_rate == 0


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [({"gama": 0.9}, "Did you mean 'gamma'"), ({"gamma": 2}, "gamma must"), ({"dueling": False}, "dueling=True")],
)
def test_bad_overrides(saved, kwargs, message):
    with pytest.raises(ValueError, match=message):
        NDQN.load(saved, **kwargs)


@pytest.mark.parametrize("damage", [lambda data: data[:5000], lambda _: b"", lambda d: d[:30000] + b"xx" + d[30002:]])
def test_a_damaged_zip_is_named(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=r"model\.zip is cut short or damaged"):
        NDQN.load(saved)


@pytest.mark.parametrize("algorithm", [A2C, QRDQN])
def test_another_algorithms_zip_is_named(algorithm, tmp_path):
    algorithm("MlpPolicy", NoiseEnv()).save(tmp_path / "other")
    with pytest.raises(ValueError, match=r"other\.zip is another algorithm's model"):
        NDQN.load(tmp_path / "other.zip")


def test_a_zip_from_a_newer_version_asks_for_an_upgrade(tmp_path):
    with zipfile.ZipFile(tmp_path / "new.zip", "w") as archive:
        archive.writestr("data", json.dumps({"_ndqn_format": 99}))
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        NDQN.load(tmp_path / "new.zip")


def test_a_small_zip_is_called_cut_short_wherever_it_is_cut(tmp_path):
    model, path = small_model(policy_kwargs={"net_arch": []}).learn(12), tmp_path / "model.zip"
    model.save(path)
    whole = path.read_bytes()
    for length in [*range(0, len(whole), 499), len(whole) - 1]:
        path.write_bytes(whole[:length])
        for read in (NDQN.load, lambda path: model.set_parameters(path, exact_match=False)):
            with pytest.raises(ValueError, match=r"model\.zip is cut short or damaged"):
                read(path)


def test_another_kind_of_zip_is_not_called_damaged(tmp_path):
    np.savez(tmp_path / "arrays.npz", np.zeros(1))
    for read in (NDQN.load, lambda path: small_model().set_parameters(path, exact_match=False)):
        with pytest.raises(ValueError, match=r"is a zip, but .* Check the path"):
            read(tmp_path / "arrays.npz")


def test_custom_objects_set_options_that_a_dqn_zip_implies_or_lacks(tmp_path):
    small_model(algorithm=DQN).save(path := tmp_path / "dqn")
    objects = {"n_steps": 5, "double": True, "loss": "mse", "gamma": 0.5, "clip_range": 0}
    model = NDQN.load(path, custom_objects=objects, gamma=0.25)
    assert (model.n_steps, model.double, model.loss, model.gamma) == (5, True, "mse", 0.25)
    assert not hasattr(model, "clip_range")
    with pytest.raises(ValueError, match="network with dueling=False"):
        NDQN.load(path, custom_objects={"dueling": True})


def draws():
    return random.random(), np.random.random(), th.rand(1).item()


@pytest.mark.parametrize("seed", [7, None])
def test_loading_an_opponent_does_not_disturb_a_run(seed, tmp_path):
    small_model(seed=seed).save(tmp_path / "opponent")

    def run(between_steps):
        seen = []
        small_model().learn(4, ConvertCallback(lambda *_: seen.append((between_steps(), draws())[1]) or True))
        return seen

    assert run(lambda: NDQN.load(tmp_path / "opponent")) == run(lambda: None)


@pytest.mark.parametrize("kwargs", [{"env": NoiseEnv()}, {"seed": 3}], ids=["env", "seed"])
def test_a_load_with_an_env_or_a_seed_seeds_as_sb3_does(saved, kwargs):
    first, second = ((NDQN.load(saved, **kwargs), draws())[1] for _ in range(2))
    assert first == second


@contextmanager
def installed(module_name):
    """Yields a function that makes an object of a new class in that module. The module is gone afterwards."""
    module = ModuleType(module_name)
    module.__version__ = "0"  # SB3 records Gym's

    def make(name, **attributes):
        kind = vars(module).setdefault(name, type(name, (), {"__module__": module_name}))
        vars(made := kind()).update(attributes)
        return made

    with pytest.MonkeyPatch.context() as patch:
        for end in range(1, len(parts := module_name.split(".")) + 1):
            patch.setitem(sys.modules, ".".join(parts[:end]), module)
        yield make


def as_in_gym(space, make):
    """With the attributes of Gym 0.17's spaces."""
    if isinstance(space, spaces.Dict):
        own = {"spaces": OrderedDict((key, as_in_gym(part, make)) for key, part in space.items())}
    else:
        own = {name: getattr(space, name) for name in ("low", "high", "n", "nvec") if hasattr(space, name)}
    return make(type(space).__name__, shape=space.shape, dtype=space.dtype, np_random=np.random.RandomState(0), **own)


def resave(path, params=None, **changes):
    data, own, variables = load_from_zip_file(path)
    save_to_zip_file(path, data | changes, own | (params or {}), variables)


@pytest.mark.parametrize(
    "space", [VECTOR, spaces.Dict({"flags": spaces.MultiBinary(2), "parts": spaces.MultiDiscrete([2, 3])})], ids=str
)
def test_a_zip_from_sb3_1_opens_without_gym(space, tmp_path):
    theirs, obs = small_model(space, DQN), space.sample()
    theirs.save(path := tmp_path / "old.zip")
    optimizer = {"policy.optimizer": th.optim.Adam(theirs.policy.parameters()).state_dict()}  # with the target's too
    with installed("gym.spaces.all") as make:
        old_spaces = {key: as_in_gym(getattr(theirs, key), make) for key in ("observation_space", "action_space")}
        resave(path, optimizer, exploration_schedule=make("BytecodeOfAnotherPython"), **old_spaces)
    with pytest.warns(UserWarning, match="truncated the optimizer state"):
        ours = NDQN.load(path)
        wider = NDQN.load(path, NoiseEnv(spaces.Box(-9, 9, (3,)) if space is VECTOR else space))
    assert (ours.observation_space, ours.action_space) == (space, theirs.action_space)
    expected = theirs.q_net(theirs.policy.obs_to_tensor(obs)[0])[0].detach()
    np.testing.assert_allclose(ours.q_values(obs), expected, atol=1e-6)
    assert wider.learn(12)._n_updates == 1


@pytest.mark.parametrize("exact_match", [True, False])
def test_dqns_weights_need_a_model_without_dueling(exact_match, tmp_path):
    (theirs := small_model(algorithm=DQN, seed=1)).save(tmp_path / "dqn")
    dueling, plain = small_model(), small_model(dueling=False)
    for given in (tmp_path / "dqn", {"policy": theirs.policy.state_dict()}, {"q_net": theirs.q_net.state_dict()}):
        with pytest.raises(RuntimeError, match="dueling=False"):
            dueling.set_parameters(given, exact_match)
    with pytest.raises(ValueError, match="dueling=True"):
        plain.set_parameters(dueling.get_parameters(), exact_match)
    plain.set_parameters(tmp_path / "dqn", exact_match)
    assert th.equal(weights(plain), weights(theirs))


def test_weights_of_which_none_fits_are_refused():
    model = small_model()
    with pytest.raises(ValueError, match="nothing would be loaded"):
        model.set_parameters({"policy": model.q_net.state_dict()}, exact_match=False)


def test_dqns_convolutions_load_into_a_dueling_model_with_a_warning():
    settings = {"policy_kwargs": {"features_extractor_kwargs": {"features_dim": 4}}}
    theirs, ours = small_model(IMAGE, DQN, seed=1, **settings), small_model(IMAGE, **settings)
    with pytest.warns(UserWarning, match="Only the layers before the streams.*dueling=False"):
        ours.set_parameters({"policy": theirs.policy.state_dict()}, exact_match=False)
    assert th.equal(*(model.q_net.features_extractor.cnn[0].weight for model in (theirs, ours)))


def test_two_loads_of_an_unseeded_model_explore_differently(tmp_path):
    small_model(seed=None).save(tmp_path / "model")
    first, second = (NDQN.load(tmp_path / "model").training_run.player.rng.random() for _ in range(2))
    assert first != second


def as_version_1(path, **assigned):
    """The releases saved whatever had been assigned to an option."""
    data = {key: value for key, value in data_of(path).items() if key != "_parts"}
    return with_members(path, {"data": json.dumps(data | assigned | {"_ndqn_format": 1})})


@pytest.mark.filterwarnings("ignore:The settings in")
@pytest.mark.parametrize(
    ("built", "assigned"),
    [
        ({}, {"dueling": False, "noisy": True}),
        ({"dueling": False, "noisy": True}, {"dueling": True, "noisy": False}),
        ({}, {"head": "c51"}),
        ({"head": {"kind": "c51", "v_min": -10, "v_max": 10}}, {"head": "scalar"}),
        ({"head": "iqn"}, {"head": "qr"}),
        ({}, {"ensemble": 5}),
        ({"ensemble": {"heads": 3, "shared": False}}, {"ensemble": 1}),
        ({}, {"torso": "mlp"}),
        ({"torso": "mlp"}, {"torso": None}),
        ({"autoscale": True, "recurrent": {"size": 4}}, {"autoscale": False, "recurrent": False}),
    ],
    ids=str,
)
def test_a_released_zip_whose_options_were_assigned_goes_by_its_weights(built, assigned, tmp_path):
    model, obs = small_model(policy_kwargs={"net_arch": [4]}, backend="torch", **built), VECTOR.sample()
    model.save(path := tmp_path / "model.zip")
    NDQN.load(as_version_1(path, **assigned)).save(path)
    assert np.array_equal(NDQN.load(path).q_values(obs), model.q_values(obs))


def test_what_the_weights_do_not_show_is_asked_for(tmp_path):
    head, obs = {"kind": "qr", "quantiles": 5}, VECTOR.sample()
    (model := small_model(policy_kwargs={"net_arch": []}, head=head)).save(path := tmp_path / "model.zip")
    with pytest.raises(ValueError, match="Pass those that it was built with"):
        NDQN.load(edited := as_version_1(path, head="scalar"))
    assert np.array_equal(NDQN.load(edited, head=head).q_values(obs), model.q_values(obs))


def test_a_weights_file_is_named_as_one(tmp_path):
    small_model().save_weights(path := tmp_path / "weights.safetensors")
    with pytest.raises(ValueError, match=r"holds weights alone.*load_weights"):
        NDQN.load(path)
