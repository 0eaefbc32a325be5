import sys
import tracemalloc
import zipfile

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_ndqn import NDQN
from sb3_ndqn.logged import adding, reader
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.spaces.observations import by_key
from tests.helpers import IMAGE, MIXED, VECTOR, NoiseEnv, small_model
from tests.logs import counting_log, everything_in

TINY = {"policy_kwargs": {"net_arch": [4]}, "backend": "torch"}


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(reader, "_MAX_PIECE_ROWS", 5)


def tiny(space=VECTOR, **kwargs):
    return small_model(space, **TINY | {"gamma": 0.5} | kwargs)


def legal(model, name):
    buffer = model.replay_buffer
    return 1 - np.unpackbits(buffer.table[name][:, 0], 1, 3)


def with_value(key, row, value, log=None):
    log = log or counting_log()
    column = list(log[key])
    column[row] = value
    return log | {key: column}


def test_returns_stop_at_ends_at_jumps_and_at_the_seam_between_logs():
    log = counting_log(9)
    log["terminations"][1] = log["truncations"][[1, 3]] = True
    log["next_observations"][6] = -1
    model = tiny(n_steps=3).add_data(log).add_data(counting_log(1, first=9))
    sample = everything_in(model.replay_buffer)
    assert sample.rewards.ravel().tolist() == [0.5, 1, 3.5, 3, 4 + 2.5 + 1.5, 8, 6, 11, 8, 9]
    assert sample.next_observations[:, 0].tolist() == [2, 2, 4, 4, -1, -1, -1, 9, 9, 10]
    assert sample.dones.ravel().tolist() == [1, 1] + [0] * 8
    assert sample.actions.ravel().tolist() == [0, 1, 2] * 3 + [0]


def test_returns_stop_at_the_seams_with_play_even_where_the_observations_match():
    space = spaces.Discrete(1)
    log = counting_log(2) | {"observations": [0, 0], "next_observations": [0, 0]}
    model = tiny(space, learning_starts=100, train_freq=1).learn(2).add_data(log).learn(2, reset_num_timesteps=False)
    assert everything_in(model.replay_buffer).discounts.ravel().tolist() == [0.25, 0.5] * 3


@pytest.mark.parametrize("form", ["lists", "columns", "npz", "compressed", "fortran", "no suffix", "opened"])
def test_each_way_to_save_a_log_gives_the_same_replay(form, tmp_path):
    log, path = counting_log(), tmp_path / "log.npz"
    log["terminations"][6] = True
    columns = {key: column.reshape(12, -1).astype(">f8") for key, column in log.items()}
    saved = {key: np.asfortranarray(column) for key, column in columns.items()} if form == "fortran" else columns
    (np.savez_compressed if form == "compressed" else np.savez)(path, **saved, infos=np.array([{}] * 12))
    with np.load(path) as opened:
        source = {
            "lists": {key: column.tolist() for key, column in log.items()},
            "columns": columns,
            "no suffix": str(tmp_path / "log"),
            "opened": opened,
        }.get(form, path)
        found, wanted = (everything_in(tiny().add_data(each).replay_buffer) for each in (source, log))
    assert [field.tolist() for field in found] == [field.tolist() for field in wanted]


@pytest.mark.parametrize("form", ["dict", "list of dicts", "npz"])
def test_dict_observations_with_an_image_as_the_env_gives_it(form, tmp_path):
    MIXED.seed(0)
    seen = [MIXED.sample() for _ in range(8)]
    parts = {key: np.array([obs[key] for obs in seen]) for key in MIXED}
    log = source = counting_log(7)
    for name, steps in {"observations": slice(7), "next_observations": slice(1, 8)}.items():
        del log[name]
        if form == "npz":
            log |= {f"{name}/{key}": part[steps] for key, part in parts.items()}
        else:
            log[name] = {key: part[steps] for key, part in parts.items()} if form == "dict" else seen[steps]
    if form == "npz":
        np.savez(source := tmp_path / "log.npz", **log)
    stored = tiny(MIXED).add_data(source).replay_buffer.next_observations
    assert (stored["image"][:, 0] == parts["image"][1:].transpose(0, 3, 1, 2)).all()
    assert (stored["vector"][:, 0] == parts["vector"][1:]).all()
    assert stored["choice"].ravel().tolist() == parts["choice"][1:].tolist()


@pytest.mark.parametrize(
    ("space", "actions", "indices", "outside"),
    [
        (spaces.Discrete(3, start=-1), [-1, 1], [0, 2], 2),
        (spaces.MultiDiscrete([2, 3], start=[0, 1]), [[0, 3], [1, 1]], [2, 3], [0, 0]),
        (spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)]), [(0, [1, 1]), (1, [0, 1])], [3, 5], (2, [0, 0])),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3)), [{"a": 1, "b": 0}] * 2, [3, 3], {"a": 0, "b": 3}),
        (spaces.MultiBinary(2), [[True, False], [0, 1]], [2, 1], [0, 2]),
    ],
)
def test_actions_are_the_envs_own(space, actions, indices, outside):
    model = tiny(env=NoiseEnv(action_space=space)).add_data(counting_log(2) | {"actions": actions})
    assert model.training_run.actions.to_index(model.replay_buffer.actions).ravel().tolist() == indices
    with pytest.raises(ValueError, match=r"row 1: actions\S* must lie in"):
        model.add_data(counting_log(2) | {"actions": [actions[0], outside]})


@pytest.mark.filterwarnings("ignore:NDQN cannot read text")
@pytest.mark.parametrize("form", ["rows", "columns", "keys"])
def test_tuple_observations_with_text_and_a_start(form):
    def log(*seen):
        columns = tuple(map(np.array, zip(*seen, strict=True)))
        given = {"rows": list(seen), "columns": columns, "keys": {str(at): each for at, each in enumerate(columns)}}
        return counting_log(len(seen)) | dict.fromkeys(["observations", "next_observations"], given[form])

    env = NoiseEnv(spaces.Tuple([spaces.Discrete(3, start=1), spaces.Text(5)]))
    model = NDQN("MultiInputPolicy", env, **TINY).add_data(log((1, "a"), (2, "b"), (3, "c")))
    assert [part.ravel().tolist() for part in model.replay_buffer.observations.values()] == [[0, 1, 2]]
    with pytest.raises(ValueError, match=r"row 2: .*from 1 to 3"):
        model.add_data(log((1, "a"), (2, "b"), (0, "c")))


ALL_LEGAL = counting_log() | {"action_masks": np.ones((12, 3)), "next_action_masks": np.ones((12, 3))}
SHUFFLED = {key: column[::-1] for key, column in counting_log(40).items()} | {"action_masks": np.ones((40, 3))}
RENAMED = {{"terminations": "dones", "rewards": "Reward"}.get(key, key): value for key, value in counting_log().items()}
BAD_LOGS = {
    "row 11: rewards holds NaN": with_value("rewards", 11, np.nan),
    r"row 6: rewards holds \[None": with_value("rewards", 6, None),
    r"row 7: rewards holds \['n/a'": with_value("rewards", 7, "n/a"),
    r"row 8: next_observations runs from 0 to 1e\+300": with_value("next_observations", 8, [0, 1e300, 0]),
    r"row 5: observations has the shape \(1, 2\)": with_value("observations", 5, [0, 1]),
    r"row 0: observations has the shape \(1, 4\)": counting_log() | {"observations": np.zeros((12, 4))},
    "row 9: actions runs from 1.5": with_value("actions", 9, 1.5),
    r"row 10: actions must lie in .*Got \[3": with_value("actions", 10, 3),
    "row 7: truncations runs from 2": with_value("truncations", 7, 2),
    "row 7: it has an action that its mask forbids": with_value("action_masks", 7, [1, 0, 1], ALL_LEGAL),
    "row 6: no action is legal": with_value("next_action_masks", 6, [0, 0, 0], ALL_LEGAL),
    "has next_action_masks but no action_masks": counting_log() | {"next_action_masks": np.ones((12, 3))},
    "breaks off after 40 of its 40 rows.*Add next_action_masks": SHUFFLED,
    "action masks in 'infos/action_mask'": counting_log() | {"infos/action_mask": np.ones((12, 3))},
    "action masks in 'infos'": counting_log() | {"infos": [{"game": {"action_masks": [1, 1, 1]}}] * 12},
    "needs 3 flags": counting_log() | {"action_masks": np.ones((12, 4))},
    "13 rows of observations and 12 of rewards, so row 12": counting_log() | {"observations": np.zeros((13, 3))},
    "lacks rewards, terminations. It has .*'Reward'.*'dones'": RENAMED,
    "Rename 'action_mask' to 'action_masks'": counting_log() | {"action_mask": np.ones((12, 3))},
    "Rename 'actions_mask' to 'action_masks'": counting_log() | {"actions_mask": np.ones((12, 3))},
    "Rename 'legal_action_masks' to 'action_masks'": counting_log() | {"legal_action_masks": np.ones((12, 3))},
    r"observations has the parts \['a'\]": counting_log() | {"observations": {"a": np.zeros((12, 3))}},
    "truncations must be an array or a list": counting_log() | {"truncations": False},
    "no rows": counting_log(0),
    "501 rows and the replay holds 500.*buffer_size=501": counting_log(501),
}


def test_bad_data_is_refused_whole_with_its_row():
    model = tiny().add_data(counting_log(2))
    for message, log in BAD_LOGS.items():
        with pytest.raises(ValueError, match=message):
            model.add_data(log)
        assert (model.replay_buffer.size(), model.replay_buffer.notes) == (2, {})
    with pytest.raises(ValueError, match="row 11"):
        model.add_data(with_value("rewards", 11, np.inf), demonstrations=True)
    assert model.replay_buffer.demonstrations is None


@pytest.mark.parametrize(
    ("space", "good", "bad", "message"),
    [
        (IMAGE, np.ones(IMAGE.shape), np.full(IMAGE.shape, 0.5), "uint8 cannot hold"),
        (spaces.MultiDiscrete([2, 4]), [1, 3], [2, 3], "must lie in"),
    ],
)
def test_observations_that_the_space_cannot_hold_are_refused(space, good, bad, message):
    with pytest.raises(ValueError, match=f"row 1: next_observations .*{message}"):
        tiny(space).add_data(counting_log(2) | {"observations": [good, good], "next_observations": [good, bad]})


def test_bad_files_are_refused_whole(tmp_path):
    model, path = tiny(buffer_size=2000), tmp_path / "log.npz"
    np.savez(path, **counting_log(2000))
    whole = path.read_bytes()
    for content, message in {
        whole[:-100]: "cut short",
        whole[:20_000] + b"\x01" + whole[20_001:]: r"observations in .*log.npz, at or before row \d+, cannot be read",
    }.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            model.add_data(path)
    np.savez(path, **counting_log())
    with zipfile.ZipFile(path) as good, zipfile.ZipFile(tmp_path / "cut.npz", "w") as cut:
        for name in good.namelist():
            cut.writestr(name, good.read(name)[:-6] if name == "rewards.npy" else good.read(name))
    with pytest.raises(ValueError, match=r"rewards in .*, at or before row 11, cannot be read"):
        model.add_data(tmp_path / "cut.npz")
    np.savez(path, **counting_log() | {"observations": np.array([{}] * 12)})
    with pytest.raises(ValueError, match="Python objects"):
        model.add_data(path)
    with pytest.raises(FileNotFoundError, match="no file"):
        model.add_data("missing.npz")
    with pytest.raises(TypeError, match="Got list"):
        model.add_data([counting_log()])
    assert model.replay_buffer.size() == 0


def test_a_file_is_never_in_memory_whole(tmp_path):
    space = spaces.Box(0, 255, (3, 64, 64), np.uint8)
    frames = np.zeros((400, *space.shape), np.uint8)
    np.savez(tmp_path / "log.npz", **counting_log(400) | {"observations": frames, "next_observations": frames})
    model = tiny(space)
    tracemalloc.start()
    try:
        model.add_data(tmp_path / "log.npz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert model.replay_buffer.size() == 400 and peak < frames.nbytes / 2


def test_columns_of_pandas_are_read_by_position_and_other_columns_are_ignored():
    table = pd.DataFrame({key: list(column) for key, column in counting_log().items()}, index=range(12, 0, -1))
    model = tiny().add_data(dict(table.assign(illegal_action=False, next_actions=0)))
    assert model.replay_buffer.observations[:, 0, 0].tolist() == list(range(12))


def test_a_log_that_displaces_older_transitions_says_so():
    model = tiny(buffer_size=20).add_data(counting_log())
    with pytest.warns(UserWarning, match="oldest 4 transitions"):
        model.add_data(counting_log(first=12))
    assert sorted(model.replay_buffer.rewards.ravel()) == list(range(4, 24))


@pytest.mark.parametrize("count", [2, 9, 31])
def test_several_envs_get_every_row_and_no_return_that_the_log_lacks(count, monkeypatch):
    monkeypatch.setattr(adding, "_SHORTEST_STRIP", 3)
    model = tiny(env=DummyVecEnv([NoiseEnv] * 3), gamma=1.0, n_steps=2).add_data(counting_log(count))
    sample = everything_in(model.replay_buffer)
    starts, stops = (obs[:, 0].long().tolist() for obs in (sample.observations, sample.next_observations))
    assert set(starts) == set(range(count)) and len(starts) == count + -count % 3
    assert sample.rewards.ravel().tolist() == [sum(range(*span)) for span in zip(starts, stops, strict=True)]
    assert max(np.subtract(stops, starts)) == (1 if count < 3 else 2)


class AddsOneByOne(CompressedReplayBuffer):
    calls = 0

    def add(self, *arguments):
        self.calls += 1
        super().add(*arguments)


@pytest.mark.filterwarnings("ignore:The log overwrites")
@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("space", [VECTOR, spaces.Discrete(3), spaces.Box(0, 255, (24, 24), np.uint8)], ids=str)
def test_a_log_is_stored_in_blocks_just_as_add_would_store_its_steps(space, n_envs, monkeypatch):
    def filled(**options):
        rng, env = (
            np.random.default_rng(0),
            DummyVecEnv([lambda: NoiseEnv(space, spaces.Discrete(3, start=-1))] * n_envs),
        )
        model = tiny(space, env=env, buffer_size=30, prioritized=True, **options)
        for count in (18, 30, 27):
            seen = rng.integers(3, size=(count + 1, *space.shape))
            log = {"observations": seen[:-1], "next_observations": seen[1:].copy(), "rewards": rng.random(count)}
            log["next_observations"][rng.random(count) < 0.2] = 2
            log["terminations"], log["truncations"] = rng.random((2, count)) < 0.15
            log["actions"], log["action_masks"] = rng.integers(-1, 2, count), rng.random((count, 3)) < 0.5
            log["action_masks"][np.arange(count), log["actions"] + 1] = True
            model.add_data(log)
        return model.replay_buffer

    stepwise = filled(replay_buffer_class=AddsOneByOne)
    monkeypatch.setattr("sb3_ndqn.replay.buffer.checked_step", None)  # with which `add` checks a single step
    assert stepwise.calls == 75 // n_envs
    np.testing.assert_equal(filled().state_dict(), stepwise.state_dict())


def test_next_masks_come_from_the_following_row_where_the_log_goes_on():
    log = counting_log(7) | {"action_masks": np.eye(3)[np.arange(7) % 3]}
    log["truncations"][1], log["next_observations"][3] = True, -1
    model = tiny().add_data(log)
    assert (legal(model, "illegal") == log["action_masks"]).all()
    every = [1, 1, 1]
    assert legal(model, "next_illegal").tolist() == [[0, 1, 0], every, [1, 0, 0], every, [0, 0, 1], [1, 0, 0], every]


def test_no_value_is_backed_up_from_a_state_whose_mask_the_log_lacks():
    log = counting_log(7) | {"action_masks": np.ones((7, 3))}
    log["truncations"][1], log["next_observations"][4] = True, -1
    sample = everything_in(tiny(n_steps=2).add_data(log).replay_buffer)
    assert sample.rewards.ravel().tolist() == [0.5, 1, 3.5, 5, 4, 8, 6]
    assert sample.dones.ravel().tolist() == [1, 1, 0, 1, 1, 1, 1]
    sample = everything_in(tiny(n_steps=2).add_data(log | {"next_action_masks": np.ones((7, 3))}).replay_buffer)
    assert not sample.dones.any()


@pytest.mark.parametrize("form", ["rows", "columns", "keys"])
def test_a_log_may_have_a_mask_for_each_part_of_the_action(form):
    parts = np.array([[0, 1, 1]] * 4), np.array([[1, 0]] * 4)
    masks = {
        "rows": {"action_masks": [[[False, True, True], [True, False]]] * 4},
        "columns": {"action_masks": parts},
        "keys": {"action_masks/0": parts[0], "action_masks/1": parts[1]},
    }[form]
    model = tiny(env=NoiseEnv(action_space=spaces.MultiDiscrete([3, 2])))
    model.add_data(counting_log(4) | {"actions": [[1, 0]] * 4} | masks)
    illegal = model.replay_buffer.state_dict()["table"]["illegal"]
    assert np.unpackbits(illegal[:, 0], 1, 6).tolist() == [[1, 1, 0, 1, 0, 1]] * 4


def test_masks_in_the_observations_are_kept():
    masks = np.eye(3)[np.arange(5) % 3]
    log = counting_log(4) | {"observations/action_mask": masks[:-1], "next_observations/action_mask": masks[1:]}
    del log["observations"], log["next_observations"]
    model = tiny(spaces.Dict({"action_mask": spaces.MultiBinary(3)})).add_data(log)
    assert (legal(model, "next_illegal") == masks[1:]).all()


def test_the_heads_of_an_ensemble_each_skip_their_own_rows():
    model = tiny(ensemble=4).add_data(counting_log(100))
    left_out = model.replay_buffer.table["left_out"][:, 0]
    assert 0.4 < left_out.mean() < 0.6 and (left_out[:, 0] != left_out[:, 1]).any()


def test_vec_normalize_learns_the_logs_statistics_and_the_replay_stays_raw():
    env, log = VecNormalize(DummyVecEnv([NoiseEnv]), gamma=1.0), counting_log(8)
    log["terminations"][3] = True
    model = tiny(env=env).add_data(log)
    assert env.obs_rms.mean == pytest.approx([3.5] * 3, abs=1e-3)
    assert env.ret_rms.var == pytest.approx(np.var([0, 1, 3, 6, 4, 9, 15, 22]), rel=1e-3)
    assert (model.replay_buffer.observations[:, 0] == log["observations"]).all()


def test_what_cannot_take_a_log_is_refused_by_name():
    with pytest.raises(ValueError, match="replay_buffer_class"):
        tiny(replay_buffer_class=ReplayBuffer, n_steps=1).add_data(counting_log())
    with pytest.raises(ValueError, match="recurrent takes no demonstrations"):
        small_model(recurrent=True).add_data(counting_log(), demonstrations=True)
    with pytest.raises(ValueError, match="outside VecNormalize"):
        tiny(env=VecFrameStack(VecNormalize(DummyVecEnv([NoiseEnv])), 2)).add_data(counting_log())


def test_demonstrations_outlast_the_ring_and_may_outnumber_it():
    model = tiny(env=DummyVecEnv([NoiseEnv] * 2), buffer_size=8, gradient_steps=0)
    model.add_data(counting_log(), demonstrations=True).learn(20)
    assert model.replay_buffer.demonstrations.rewards.ravel().tolist() == list(range(12))


@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*env_spec")
def test_a_minari_dataset_by_itself_and_by_its_id(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def episode(first, steps, reward=1.0, first_mask=0):
        obs, flags = counting_log(steps + 1, first)["observations"], [False] * steps
        masks = np.int8([[1, 0, 1]] * steps + [[0, 1, 0]])[first_mask:]
        infos = {"game": {"action_masks": masks}} if first else {"action_mask": masks}
        rewards = [1.0] * (steps - 1) + [reward]
        return EpisodeBuffer(None, None, None, obs, [2] * steps, rewards, flags, flags, infos)

    def dataset(name, *episodes):
        spaces_ = {"observation_space": VECTOR, "action_space": spaces.Discrete(3)}
        return minari.create_dataset_from_buffers(name, list(episodes), **spaces_)

    for source in (dataset("own/good-v0", episode(0, 2), episode(2, 6)), "own/good-v0"):
        model = tiny(n_steps=2).add_data(source)
        sample = everything_in(model.replay_buffer)
        assert sample.next_observations[:, 0].tolist() == [2, 2, 4, 5, 6, 7, 8, 8] and not sample.dones.any()
        assert legal(model, "next_illegal")[:, 1].tolist() == [0, 1, 0, 0, 0, 0, 0, 1]
    with pytest.raises(ValueError, match="row 6 of episode 1: rewards"):
        tiny().add_data(dataset("own/bad-v0", episode(0, 2), episode(2, 7, np.nan)))
    with pytest.raises(ValueError, match="action masks in the infos of episode 0"):
        tiny().add_data(dataset("own/no-first-mask-v0", episode(0, 2, first_mask=1)))
    with pytest.raises(ValueError, match=r"actions from Discrete\(3\)"):
        tiny(env=gym.make("CartPole-v1")).add_data("own/good-v0")
    with pytest.raises(FileNotFoundError, match="minari download own/absent-v0"):
        tiny().add_data("own/absent-v0")


@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*env_spec")
@pytest.mark.parametrize("is_nested", [False, True])
def test_minaris_jpeg_is_named_for_pictures_and_refused_for_codes(is_nested, tmp_path, monkeypatch, recwarn):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    codes = np.random.default_rng(0).integers(6, size=(3, 32, 32), dtype=np.uint8)
    space = spaces.Box(0, 255, (32, 32), np.uint8)
    space = spaces.Dict(map=space) if is_nested else space

    def dataset(name, *games, **options):
        games = [{"map": frames} if is_nested else frames for frames in games]
        episodes = [EpisodeBuffer(None, None, None, obs, [0, 1], [0, 0], [False] * 2, [False] * 2, {}) for obs in games]
        options |= {"observation_space": space, "action_space": spaces.Discrete(3)}
        return minari.create_dataset_from_buffers(name, episodes, **options)

    model = tiny(space)
    with pytest.raises(ValueError, match=r"grid of codes.*jpeg_encoding=False"):
        model.add_data(dataset("codes-v0", codes))
    model.add_data(dataset("exact-v0", codes, jpeg_encoding=False))
    (stored,) = by_key(model.replay_buffer.observations).values()
    assert (stored[:, 0] == codes[:2]).all()
    assert not [each for each in recwarn if "JPEG" in str(each.message)]
    with pytest.warns(UserWarning, match="jpeg_encoding=False"):
        model.add_data(dataset("pictures-v0", codes * 0, codes * 50))
    assert model.replay_buffer.size() == 6


def test_an_id_without_minari_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(ImportError, match="pip install"):
        tiny().add_data("own/good-v0")
