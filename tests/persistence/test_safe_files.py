"""No file runs code unless it is trusted. The code here is harmless: it writes a marker."""

import copy
import io
import json
import pickle
import shutil
import sys
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import torch as th
import yaml
from click.testing import CliRunner
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_ndqn import NDQN, Agent, MlpPolicy
from sb3_ndqn.cli import main
from sb3_ndqn.persistence.archive import write_archive
from tests.helpers import NoiseEnv, ndqn, small_model
from tests.saved_files import data_of, members_of, pickled, with_data, with_members, with_recipe

TINY = {"policy_kwargs": {"net_arch": []}, "buffer_size": 8}
RELEASED = Path(__file__).parents[1] / "fixtures" / "v1" / "model.zip"
MARK = f"{__name__}.mark"
marker = None


def mark(*_, **__):
    marker.touch()
    return 0.5


class Marking:
    def __init__(self, *_, **__):
        mark()


class Payload:
    def __reduce__(self):
        return open, (str(marker), "w")


@pytest.fixture(autouse=True)
def fresh_marker(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "marker", tmp_path / "marker")


@pytest.fixture
def saved(tmp_path):
    NDQN("MlpPolicy", "CartPole-v1", backend="torch", **TINY).save(tmp_path / "model.zip")
    return tmp_path / "model.zip"


def runs(action, *arguments, **keywords):
    """Whether it writes the marker, whatever else becomes of it."""
    marker.unlink(missing_ok=True)
    with suppress(Exception):
        action(*arguments, **keywords)
    return marker.exists()


def play(path, trust=False):
    NDQN.load(path, trust=trust).make_env()


def command(*words):
    return lambda path, trust=False: CliRunner().invoke(main, [words[0], str(path), *words[1:], *["--trust"] * trust])


def places(node, route=()):
    """The keys and indices that lead to each node of a JSON tree."""
    items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, item in items:
        yield (*route, key)
        yield from places(item, (*route, key))


def replaced(tree, route, value):
    tree = copy.deepcopy(tree)
    reduce(getitem, route[:-1], tree)[route[-1]] = value
    return tree


def torch_saved(value):
    th.save(value, file := io.BytesIO())
    return file.getvalue()


pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("writer", ["ours", "release", "dqn"])
def test_a_pickle_in_any_place_of_data_does_not_run(writer, saved):
    if writer == "release":
        shutil.copy(RELEASED, saved)
    elif writer == "dqn":
        DQN("MlpPolicy", "CartPole-v1", **TINY).save(saved)
    data, payload = data_of(saved) | {"env": None, "new": None}, pickled(pickle.dumps(Payload()))
    routes = [route for route in places(data) if writer == "ours" or len(route) == 1]
    for route in routes:
        edited = with_members(saved, {"data": json.dumps(replaced(data, route, payload))})
        assert not runs(play, edited), route
    for key in ("gamma", "learning_rate", "policy_class", "observation_space", "new"):
        assert runs(play, with_data(saved, **{key: payload}), trust=True), key


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_inside_an_allowed_value_does_not_run(protocol, saved):
    space = copy.deepcopy(NoiseEnv().observation_space)
    space.note = Payload()
    for value in (space, np.array([Payload()]), {Payload(): 1}, {Payload()}, [{"deep": (Payload(),)}]):
        edited = with_data(saved, new=pickled(pickle.dumps(value, protocol)))
        assert (runs(NDQN.load, edited), runs(NDQN.load, edited, trust=True)) == (False, True)


def test_a_pickle_as_any_member_does_not_run(saved):
    model = NDQN.load(saved)
    for name in [*members_of(saved), "replay", "tensors.pth", "other.pth"]:
        for content in (pickle.dumps(Payload()), torch_saved({"weight": Payload()})):
            edited = with_members(saved, {name: content})
            assert not runs(NDQN.load, edited) and not runs(model.set_parameters, edited), name
        assert runs(NDQN.load, edited, trust=True) == name.endswith(".pth")
    with pytest.raises(ValueError, match=r"its member other\.pth, .*open.*trust=True"):
        NDQN.load(edited)


def test_each_way_to_open_a_model_asks_for_trust(saved, tmp_path):
    edited, bare = with_data(saved, policy_class=pickled(pickle.dumps(Payload()))), tmp_path / "bare.zip"
    bare.write_bytes(pickle.dumps(Payload()))
    commands = command("eval"), command("play"), command("export", "--onnx", str(tmp_path / "a.onnx"))
    for opener in (NDQN.load, Agent, *commands):
        assert (runs(opener, edited), runs(opener, bare), runs(opener, edited, trust=True)) == (False, False, True)
    error = ndqn("eval", edited, fails=True)
    assert all(word in error for word in ("io.open", "custom_objects={'policy_class'", "trust=True", "--trust"))


def test_a_runs_other_files_do_not_run(saved, tmp_path):
    (settings := tmp_path / "CartPole-v1").mkdir()
    saved.rename(tmp_path / "CartPole-v1.zip")
    for name in ("replay_buffer.pkl", "CartPole-v1/vecnormalize.pkl"):
        (tmp_path / name).write_bytes(pickle.dumps(Payload()))
    for name in ("config.yml", "args.yml"):
        (settings / name).write_text(yaml.dump({"eval_env_kwargs": {"key": Payload()}}))
    assert not runs(Agent, tmp_path)
    assert (runs(command("eval"), tmp_path), runs(command("eval"), tmp_path, trust=True)) == (False, True)


@pytest.mark.parametrize("uses_her", [False, True])
def test_a_pickle_in_any_place_of_a_replay_does_not_run(uses_her, tmp_path):
    options = {"env": BitFlippingEnv(2), "replay_buffer_class": HerReplayBuffer if uses_her else None, **TINY}
    model, path = NDQN("MultiInputPolicy", n_steps=1, backend="torch", **options), tmp_path / "replay.pkl"
    buffer = DQN("MultiInputPolicy", **options).replay_buffer
    for key in [*sorted(vars(buffer).keys() - {"env"}), "new", None]:
        edited = object.__new__(type(buffer))
        vars(edited).update(
            vars(buffer), **{key or "": np.array([{"info": Payload()}]) if key == "infos" else Payload()}
        )
        path.write_bytes(pickle.dumps(edited if key else Payload()))
        assert (runs(model.load_replay_buffer, path), runs(model.load_replay_buffer, path, trust=True)) == (False, True)
    with pytest.raises(ValueError, match=r"io\.open.*trust=True"):
        model.load_replay_buffer(path)


def test_an_archive_takes_no_pickle_and_no_array_of_objects(tmp_path):
    model, path = small_model(), tmp_path / "replay.pkl"
    model.save_replay_buffer(path)
    for name in members_of(path):
        assert not runs(model.load_replay_buffer, with_members(path, {name: pickle.dumps(Payload())}))
    manifest = json.loads(members_of(path)["manifest.json"]) | {"content": {"array": ["|O", [1]]}}
    with pytest.raises(ValueError, match="array of objects"):
        model.load_replay_buffer(with_members(path, {"manifest.json": json.dumps(manifest)}))


def test_a_replay_file_does_not_pass_for_the_pickled_replay_of_a_snapshot(tmp_path):
    with (path := tmp_path / "replay.pkl").open("wb") as file:
        write_archive(file, "replay", 2, pickle.dumps(Payload()))
    assert not runs(small_model().load_replay_buffer, path)


def test_a_pickle_in_any_place_of_a_policy_does_not_run(tmp_path):
    small_model(**TINY).policy.save(path := tmp_path / "policy.pth")
    content = th.load(path, weights_only=False)
    for route in [route for route in places(content) if len(route) <= 2]:
        th.save(replaced(content, route, Payload()), path)
        assert (runs(MlpPolicy.load, path), runs(MlpPolicy.load, path, trust=True)) == (False, True), route


def train(path, trust=False):
    NDQN.load(path, NDQN.load(path, trust=trust).make_env(), trust=trust, learning_starts=0).learn(4)


@pytest.mark.parametrize("name", ["mark", "Marking"])
def test_a_name_in_a_setting_is_not_called(name, saved):
    path, named = f"{__name__}.{name}", {":import:": [f"{__name__}:{name}", None]}
    settings = [{key: value} for key in ("loss", "extra_loss", "head", "torso", "sampler") for value in (path, named)]
    settings += [{key: named} for key in ("learning_rate", "policy_class", "replay_buffer_class", "_setup_model")]
    settings += [
        {"policy_kwargs": {key: named}} for key in ("activation_fn", "optimizer_class", "features_extractor_class")
    ]
    settings += [{"new": {tag: [f"{__name__}:{name}", {}]}} for tag in (":enum:", ":named_tuple:", ":object:")]
    parts = data_of(saved)["_parts"]
    parts["choices"] |= {"chosen": {"extra_loss": path}, "is_auto": True}
    for changes in [*settings, {"_parts": parts}]:
        assert not runs(train, with_data(saved, **changes)), changes
    for changes in ({"loss": path}, {"learning_rate": named}, {"policy_kwargs": {"optimizer_class": named}}):
        assert runs(train, with_data(saved, **changes), trust=True), changes


def test_a_name_in_the_recipe_is_not_called(saved):
    named = {":import:": [f"{__name__}:mark", None]}
    transform = {"gymnasium.wrappers.TransformReward": {"func": named}}
    for key, wrapper in [("env_wrapper", MARK), ("vec_env_wrapper", [{MARK: {}}]), ("env_wrapper", [transform])]:
        edited = with_recipe(saved, **{key: wrapper})
        assert NDQN.load(edited).q_values(np.zeros(4)).shape == (2,)
        with pytest.raises(ValueError, match=rf"the {key} of its env, .*mark.*trust=True"):
            play(edited)
        assert not runs(command("eval", "--env", "CartPole-v1", "--wrapper", "gymnasium.Wrapper"), edited)
        assert runs(train, edited, trust=True)


@pytest.mark.parametrize("module", ["program.__main__", "download.module"])
def test_no_program_is_imported_and_no_module_that_came_with_the_file(module, saved, tmp_path, monkeypatch):
    for name in ("program/__main__.py", "download/module.py"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(f"open({str(marker)!r}, 'w').close()")
    saved = saved.rename(tmp_path / "download" / "model.zip")
    monkeypatch.syspath_prepend(tmp_path)
    for changes in ({"torso": f"{module}.Name"}, {"env": f"{module}:CartPole-v1"}):
        assert not runs(play, with_data(saved, **changes))
    for changes in ({"env_id": f"{module}:CartPole-v1"}, {"env_wrapper": f"{module}.Name"}, {"gym_packages": [module]}):
        assert not runs(play, edited := with_recipe(saved, **changes))
    assert runs(play, edited, trust=True)
    for name in (module, module.partition(".")[0]):
        del sys.modules[name]


def test_a_zip_reaches_no_method_and_no_other_attribute(saved):
    with pytest.raises(ValueError, match="as its predict"):
        NDQN.load(with_data(saved, predict=1))
    for member, content in {"q_net.pth": {}, "pytorch_variables.pth": {"parts": th.zeros(1)}}.items():
        with pytest.raises(ValueError, match="which this model lacks"):
            NDQN.load(with_members(saved, {member: torch_saved(content)}))
