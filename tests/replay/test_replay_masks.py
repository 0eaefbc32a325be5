import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN

from sb3_ndqn import NDQN
from sb3_ndqn.persistence import migrations
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from tests.helpers import VECTOR, NoiseEnv, small_model
from tests.logs import counting_log

STATES, ACTIONS = spaces.Discrete(2), spaces.Discrete(2)
LOOPS = {
    "observations": [0, 0, 1, 1] * 2,
    "actions": [0, 1] * 4,
    "rewards": [1.0] * 8,
    "next_observations": [0, 0, 1, 1] * 2,
    "terminations": [False] * 8,
    "truncations": [True] * 8,
    "action_masks": np.ones((8, 2), bool),
    "next_action_masks": [[False, False]] * 2 + [[True, True]] * 2 + [[False, False]] * 2 + [[True, True]] * 2,
}


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "torch"},
        {"backend": "native"},
        {"backend": "torch", "munchausen": {"tau": 0.001}},
        {"backend": "native", "munchausen": {"tau": 0.001}},
        {"backend": "torch", "recurrent": {"size": 8, "length": 2, "burn_in": 0}},
    ],
    ids=str,
)
def test_a_step_to_an_unknown_mask_is_worth_its_reward_alone(options):
    """Each state leads to itself for a reward of 1. Only in state 1 is the next mask known, so it is worth 2."""
    settings = {"gamma": 0.5, "n_steps": 3, "learning_rate": 0.03, "target_update_interval": 10, "conservative": 0}
    model = NDQN.from_spaces(
        STATES, ACTIONS, policy="MlpPolicy", policy_kwargs={"net_arch": [8]}, seed=0, **settings, **options
    )
    model.add_data(LOOPS).learn_offline(120)
    assert model.q_values(np.arange(2)) == pytest.approx(np.array([[1, 1], [2, 2]]), abs=0.15)


ASSUMED = {"replay_buffer_kwargs": {"assume_legal": True}}
MASKED_LOG = counting_log() | {"action_masks": np.ones((12, 3))}
ZEROS = np.zeros((1, 3), np.float32)


class MethodMasks(NoiseEnv):
    def action_masks(self):
        return [True, True, False]


class InfoMasks(NoiseEnv):
    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": np.int8([1, 1, 0])}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": np.int8([1, 1, 0])}


def model_on(env_class=NoiseEnv, **options):
    return small_model(env=env_class(), **{"backend": "torch", "learning_starts": 99} | options)


@pytest.mark.parametrize("kind", ["ours", "DQN's", "demonstrations", "partly masked"])
def test_a_saved_replay_without_masks_is_refused_unless_all_was_legal(kind, tmp_path):
    saver = {
        "ours": lambda: model_on().learn(12),
        "DQN's": lambda: small_model(algorithm=DQN, learning_starts=99).learn(12),
        "demonstrations": lambda: model_on().add_data(counting_log(), demonstrations=True),
        "partly masked": lambda: model_on().add_data(MASKED_LOG).learn(4),
    }[kind]()
    saver.save_replay_buffer(tmp_path / "replay")
    model = model_on(MethodMasks).learn(4)
    with pytest.raises(ValueError, match=r"action masks.*assume_legal"):
        model.load_replay_buffer(tmp_path / "replay")
    assert model.replay_buffer.size() == 4
    model.save(tmp_path / "model")
    model = NDQN.load(tmp_path / "model", MethodMasks(), **ASSUMED)
    model.load_replay_buffer(tmp_path / "replay")
    assert model.learn(4).replay_buffer.size() == saver.replay_buffer.size() + 4
    model.train(1, 8)


def test_a_replay_with_masks_loads_once_the_steps_without_are_overwritten(tmp_path):
    model = model_on(buffer_size=8, **ASSUMED).learn(4)
    model.set_env(MethodMasks())
    model.learn(4).save_replay_buffer(tmp_path / "mixed")
    model.learn(4).save_replay_buffer(tmp_path / "masked")
    loader = model_on(MethodMasks)
    with pytest.raises(ValueError, match="action masks"):
        loader.load_replay_buffer(tmp_path / "mixed")
    loader.load_replay_buffer(tmp_path / "masked")
    assert loader.learn(4).replay_buffer.size() == 8


def test_masks_that_show_only_at_the_reset_refuse_what_was_stored_before():
    model = model_on(InfoMasks).add_data(counting_log())
    for _ in range(2):
        with pytest.raises(ValueError, match=r"action masks.*replay_buffer.reset"):
            model.learn(4)
    assert model.replay_buffer.size() == 12
    model.replay_buffer.reset()
    assert model.learn(4).replay_buffer.size() == 4


def test_masks_cannot_begin_in_the_middle_of_an_own_loop():
    model = NDQN.from_spaces(VECTOR, spaces.Discrete(3), policy="MlpPolicy", backend="torch")
    model.act(ZEROS[0])
    model.observe(ZEROS[0], 0.0, False, False)
    with pytest.raises(ValueError, match="action masks"):
        model.act(ZEROS[0], action_masks=[True, False, False])
    model.replay_buffer.reset()
    assert model.act(ZEROS[0], action_masks=[True, False, False]) == 0


@pytest.mark.parametrize("demonstrations", [False, True])
def test_logs_with_and_without_masks_do_not_mix(demonstrations):
    for model in (model_on(MethodMasks), model_on().add_data(MASKED_LOG)):
        with pytest.raises(ValueError, match=r"the log has none.*all true"):
            model.add_data(counting_log(), demonstrations)
    model = model_on().add_data(counting_log(), demonstrations)
    with pytest.raises(ValueError, match="steps in its replay have none"):
        model.add_data(MASKED_LOG)
    assert model.add_data(counting_log()).replay_buffer.size() == (12 if demonstrations else 24)


def test_add_refuses_a_step_whose_mask_it_cannot_know():
    step = ZEROS, ZEROS, np.array([0]), np.ones(1), [False], [{}]
    with pytest.raises(ValueError, match=r"action masks.*add_data"):
        model_on(MethodMasks).replay_buffer.add(*step)
    buffer = model_on(MethodMasks, **ASSUMED).replay_buffer
    buffer.add(*step)
    assert buffer.size() == 1


def test_steps_that_an_override_of_add_makes_up_have_no_masks():
    class Doubling(CompressedReplayBuffer):
        def add(self, *step):
            super().add(*step)
            super().add(*step)

    with pytest.raises(ValueError, match="action masks"):
        model_on(MethodMasks, replay_buffer_class=Doubling, learning_starts=0).learn(4)


def test_the_masks_of_a_step_that_an_override_of_add_drops_are_dropped_too():
    class OnlyFirst(CompressedReplayBuffer):
        def add(self, *step):
            if not self.size():
                super().add(*step)

    log = counting_log(2) | {"action_masks": np.ones((2, 3))}  # the second row's next mask is unknown
    assert model_on(replay_buffer_class=OnlyFirst).add_data(log).replay_buffer.sample(1).dones.item() == 0


def test_steps_of_the_first_release_without_masks_load_only_as_part_of_a_snapshot():
    content = {"state": model_on().learn(4).replay_buffer.state_dict()}
    for key in ("written", "masked_rows", "compressed", "sampler", "priorities", "demonstrations"):
        del content["state"][key]
    buffer = model_on(MethodMasks).replay_buffer
    with pytest.raises(ValueError, match="saved replay"):
        buffer.load_state_dict(migrations.replay(content)["state"])
    buffer.load_state_dict(migrations.replay(content, assume_legal=True)["state"])
    assert buffer.size() == buffer.written == 4
