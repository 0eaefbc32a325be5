import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback

from sb3_ndqn import NDQN
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.spaces.observations import by_key
from tests.helpers import ScriptedEnv

ACTIONS = spaces.Discrete(4)
STACK = spaces.Box(0, 255, (4, 12, 12), np.uint8)
SPACES = {
    "vector": spaces.Box(-9, 9, (2,), np.float32),
    "stack": STACK,
    "channel-last floats": spaces.Box(0, 255, (8, 8, 3), np.float32),
    "one frame": spaces.Box(0, 255, (24, 24), np.uint8),
    "stack of colour frames": spaces.Box(0, 255, (3, 8, 8, 3), np.uint8),
    "deep stack": spaces.Box(0, 255, (6, 10, 10), np.uint8),
    "dict": spaces.Dict({"image": STACK, "vector": spaces.Box(-9, 9, (2,), np.float32)}),
}


def collect(*episodes, steps):
    model = NDQN("MlpPolicy", ScriptedEnv(*episodes), gamma=0.5, n_steps=3, learning_starts=99)
    return model.learn(steps)


def transition(buffer, row):
    sample = buffer.gather(np.array([row]), np.array([0]))
    return {name: value.item() for name, value in sample._asdict().items() if name != "actions"}


@pytest.mark.parametrize(("terminated", "truncated", "done"), [(False, True, 0), (True, False, 1), (True, True, 1)])
def test_a_return_stops_at_the_episodes_end(terminated, truncated, done):
    episodes = (
        [5, (6, 1, False, False), (7, 2, terminated, truncated)],
        [100, (101, 50, False, False), (0, 0, True, False)],
    )
    buffer = collect(*episodes, steps=4).replay_buffer
    expected = {"observations": 5, "next_observations": 7, "rewards": 2, "discounts": 0.25, "dones": done}
    assert transition(buffer, 0) == expected
    assert transition(buffer, 2)["observations"] == 100


def test_a_reset_between_calls_of_learn_ends_the_return_even_if_the_observation_repeats():
    model = collect([0, *[(0, 1, False, False)] * 9], steps=4).learn(4)
    assert [transition(model.replay_buffer, row)["rewards"] for row in range(5)] == [1.75, 1.75, 1.5, 1, 1.75]


def test_the_step_on_which_a_callback_stops_training_is_kept():
    model = collect([0, *[(step, step, False, False) for step in range(1, 20)]], steps=0)
    model.learn(8, ConvertCallback(lambda local, _: local["self"].num_timesteps != 2))
    model.learn(4, reset_num_timesteps=False)
    assert model.replay_buffer.observations.ravel().tolist() == [0, 1, 2, 3, 4, 5]
    assert model.replay_buffer.next_observations.ravel().tolist() == [1, 2, 3, 4, 5, 6]


def test_a_window_wraps_with_the_ring_but_stops_at_the_newest_row():
    buffer = CompressedReplayBuffer(4, ScriptedEnv.observation_space, ACTIONS, n_steps=3, gamma=0.5)
    for step in range(6):  # the ring ends up holding steps 4, 5, 2, 3
        buffer.add(np.float32([[step]]), np.float32([[step + 1]]), np.zeros(1), np.float32([step]), np.zeros(1), [{}])
    seen = [transition(buffer, row) for row in range(4)]
    assert [each["rewards"] for each in seen] == [4 + 2.5, 5, 2 + 1.5 + 1, 3 + 2 + 1.25]
    assert [each["discounts"] for each in seen] == [0.25, 0.5, 0.125, 0.125]


def evolve(rng, space, obs):
    """The next observation: the same, slid by some frames along either end axis, refilled, or unrelated."""
    if isinstance(space, spaces.Dict):
        return {key: evolve(rng, part, obs and obs[key]) for key, part in space.items()}
    fresh = rng.integers(0, 3, space.shape).astype(space.dtype)
    kind = "unrelated" if obs is None else rng.choice(["slide"] * 5 + ["same", "refill", "unrelated"])
    axis = -1 if space.shape[-1] == 3 and len(space.shape) == 3 else 0
    depth = space.shape[axis]
    if kind == "slide":
        return np.concatenate([obs, fresh], axis).take(np.arange(depth) + rng.choice([1, 1, 1, 2]), axis)
    return {"same": obs, "refill": fresh.take([0] * depth, axis), "unrelated": fresh}[kind]


def batched(items):
    return (
        {key: batched([item[key] for item in items]) for key in items[0]}
        if isinstance(items[0], dict)
        else np.array(items)
    )


def same(first, second):
    return all(np.array_equal(part, by_key(second)[key]) for key, part in by_key(first).items())


def naive_return(history, start, n_steps, gamma):
    total, taken = 0.0, []
    for step in history[start : start + n_steps]:
        if taken and (taken[-1]["done"] or not same(taken[-1]["next"], step["obs"])):
            break
        total += gamma ** len(taken) * step["reward"]
        taken.append(step)
    return total, gamma ** len(taken), taken[-1]


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("seed", range(4))
def test_every_cell_equals_a_naive_oracle(name, seed):
    rng, space = np.random.default_rng(seed), SPACES[name]
    n_envs, rows = int(rng.integers(1, 4)), [1, 7, 90, 400][seed]
    buffer = CompressedReplayBuffer(rows * n_envs, space, ACTIONS, "cpu", n_envs)
    histories = [[] for _ in range(n_envs)]
    current = [evolve(rng, space, None) for _ in range(n_envs)]
    for count in range(1, 301):
        for env, history in enumerate(histories):
            done = rng.random() < 0.1
            step = {"obs": current[env], "next": evolve(rng, space, current[env]), "action": rng.integers(4)}
            history.append(step | {"reward": rng.normal(), "done": done, "timeout": done and rng.random() < 0.5})
            current[env] = evolve(rng, space, step["next"]) if done or rng.random() < 0.05 else step["next"]
        columns = (batched([h[-1][key] for h in histories]) for key in ("obs", "next", "action", "reward", "done"))
        buffer.add(*columns, [{"TimeLimit.truncated": history[-1]["timeout"]} for history in histories])
        if count not in (1, 5, 130, 300):
            continue
        buffer.n_steps, buffer.gamma = int(rng.integers(1, 7)), rng.random()
        assert buffer.size() == min(count, rows)
        kept = np.arange(count - buffer.size(), count)
        for env, history in enumerate(histories):
            sample = buffer.gather(kept % rows, np.full(len(kept), env))
            returns, discounts, lasts = zip(
                *(naive_return(history, i, buffer.n_steps, buffer.gamma) for i in kept), strict=True
            )
            assert same(sample.observations, batched([history[i]["obs"] for i in kept]))
            assert same(sample.next_observations, batched([last["next"] for last in lasts]))
            assert sample.actions.ravel().tolist() == [history[i]["action"] for i in kept]
            assert sample.dones.ravel().tolist() == [last["done"] and not last["timeout"] for last in lasts]
            np.testing.assert_allclose(sample.rewards.ravel(), returns, atol=1e-5)
            np.testing.assert_allclose(sample.discounts.ravel(), discounts, atol=1e-6)


def test_sampling_is_uniform_over_the_filled_cells():
    buffer = CompressedReplayBuffer(1000, ScriptedEnv.observation_space, ACTIONS, n_envs=2)
    buffer.rng = np.random.default_rng(0)
    for step in (0, 2, 4):
        obs = np.float32([[step], [step + 1]])
        buffer.add(obs, obs, np.zeros(2), np.zeros(2), np.zeros(2), [{}, {}])
    counts = np.bincount(buffer.sample(6000).observations.ravel().long())
    np.testing.assert_allclose(counts, [1000] * 6, atol=100)


def test_memory_follows_use_and_stops_at_the_capacity():
    space = spaces.Box(0, 255, (4, 40, 40), np.uint8)
    frames = np.random.default_rng(0).integers(0, 256, (1, 3004, 40, 40), np.uint8)  # noise does not compress

    def used(capacity, steps):
        tracemalloc.start()
        buffer = CompressedReplayBuffer(capacity, space, ACTIONS)
        for i in range(steps):
            buffer.add(frames[:, i : i + 4], frames[:, i + 1 : i + 5], 0, 0, False, [{}])
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    assert used(10**9, 0) < 100_000
    assert used(10**9, 1000) < 1.2 * 1000 * 1600  # one frame per step, of the eight given
    assert used(500, 3000) < 1.2 * (500 + 256) * 1600


def test_similar_frames_compress_in_dict_observations_too():
    space = spaces.Dict({"image": spaces.Box(0, 255, (1, 40, 40), np.uint8)})
    buffer = CompressedReplayBuffer(1000, space, ACTIONS)
    frame = np.random.default_rng(0).integers(0, 256, (1, 1, 40, 40), np.uint8)
    for step in range(255):
        before = frame.copy()
        frame.flat[0] = step
        buffer.add({"image": before}, {"image": frame}, np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    blocks = buffer.state_dict()["stores"]["image"]["logs"][0]["blocks"]
    assert len(blocks) == 2
    assert sum(map(len, blocks)) < 256 * 60


def test_sampling_an_empty_buffer_says_so():
    with pytest.raises(ValueError, match="empty"):
        CompressedReplayBuffer(10, STACK, ACTIONS).sample(1)


def test_decompressing_everything_is_refused_past_a_limit(monkeypatch):
    monkeypatch.setattr("sb3_ndqn.replay.observations._MAX_DECOMPRESSED_BYTES", 15)
    with pytest.raises(MemoryError, match="gather"):
        _ = collect([0, (0, 0, True, False)], steps=4).replay_buffer.observations


def test_decoded_frames_are_the_same_frames_and_leave_with_their_rows():
    space, rng = spaces.Box(0, 255, (2, 16, 16), np.uint8), np.random.default_rng(0)
    plain, fast, loaded = (
        CompressedReplayBuffer(600, space, spaces.Discrete(2), n_envs=2, keep_decoded=keep) for keep in (0, 1, 1)
    )
    frames = rng.integers(256, size=(2004, 16, 16), dtype=np.uint8)
    for step in range(1000):  # the second env's stack does not slide, so it logs twice as many frames
        obs, next_obs = (np.stack([frames[at : at + 2], frames[2 * at : 2 * at + 2]]) for at in (step, step + 1))
        for buffer in (plain, fast):
            buffer.add(obs, next_obs, np.zeros(2), 0, False, [{}, {}])
        if step % 111 == 0:
            loaded.load_state_dict(plain.state_dict())
            for buffer in (fast, loaded):
                assert np.array_equal(buffer.observations, plain.observations)
                assert np.array_equal(buffer.next_observations, plain.next_observations)
    (store,) = fast.stored_observations._stores.values()
    assert 600 < len(store._decoded._ring) < 760


@pytest.mark.parametrize(
    ("shape", "dtype", "is_compressed"),
    [
        ((50, 4), "f4", False),
        ((50, 4), "f8", False),
        ((32, 32), "f4", True),
        ((24, 24), "u1", True),
        ((8, 8, 3), "f4", True),
    ],
)
def test_pictures_are_compressed_and_small_tables_of_floats_are_not(shape, dtype, is_compressed):
    buffer = CompressedReplayBuffer(4, spaces.Box(0, 9, shape, np.dtype(dtype)), ACTIONS)
    (store,) = buffer.state_dict()["stores"].values()
    assert ("logs" in store) == is_compressed


def test_a_table_that_was_saved_compressed_opens_whole_and_takes_more_steps(monkeypatch):
    space = spaces.Box(0, 1, (50, 4), np.float32)
    tables = np.random.default_rng(0).random((141, 1, 50, 4), np.float32)
    loaded = CompressedReplayBuffer(200, space, ACTIONS)
    with monkeypatch.context() as patch:
        patch.setattr("sb3_ndqn.replay.observations.MIN_COMPRESSED_TABLE_BYTES", 0)
        saved = CompressedReplayBuffer(200, space, ACTIONS)
    for step in range(139):
        saved.add(tables[step], tables[step + 1], np.zeros(1), 0, False, [{}])
    loaded.load_state_dict(saved.state_dict())
    loaded.add(tables[139], tables[140], np.zeros(1), 0, False, [{}])
    assert np.array_equal(loaded.observations, tables[:-1])
    assert np.array_equal(loaded.next_observations, tables[1:])
