import math
from collections import deque
from functools import partial

import numpy as np
import optuna
import pytest
import torch as th
import yaml
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn import NDQN, Head, Sampler
from sb3_ndqn.callbacks import SnapshotCallback
from sb3_ndqn.zoo import search_space
from tests.callbacks.test_snapshots import SavingEnv, interrupt
from tests.extensions import LeastSeenSampler, PoolingTorso, TwoHotHead, absolute, conservative
from tests.helpers import IMAGE, ScriptedEnv, small_model, weights
from tests.learning.test_learner import first_update
from tests.masked_envs import MethodMaskEnv

pytestmark = pytest.mark.filterwarnings("error:This resume is not exact")

OWN = {"head": TwoHotHead, "torso": PoolingTorso, "sampler": LeastSeenSampler, "extra_loss": conservative}
PATHS = {name: f"tests.extensions.{own.__name__}" for name, own in OWN.items()}
ENDS_ON_4 = [0, (0, 4, True, False)]


def test_a_loss_function_replaces_the_huber_loss():
    assert first_update(ENDS_ON_4, [1.0, 1.0], [0.0, 0.0], loss=absolute)["train/loss"] == 3


def test_an_extra_loss_is_added():
    log = first_update(ENDS_ON_4, [1.0, 1.0], [0.0, 0.0], extra_loss=conservative)
    assert log["train/loss"] == pytest.approx(2.5 + math.log(2))


def test_a_samplers_weights_scale_the_whole_loss():
    options = {"extra_loss": conservative, "sampler": {"kind": LeastSeenSampler, "weight": 0.5}}
    log = first_update(ENDS_ON_4, [1.0, 1.0], [0.0, 0.0], **options)
    assert log["train/loss"] == pytest.approx((2.5 + math.log(2)) / 2)


def test_a_sampler_chooses_the_batch_and_hears_its_errors():
    class Second(Sampler):
        def draw(self, rng, filled, count):
            return np.ones(count, int)

        def reprioritise(self, cells, errors):
            self.heard = cells.tolist(), errors.tolist()

    model = small_model(env=ScriptedEnv(ENDS_ON_4, [0, (0, 9, True, False)]), sampler=Second).learn(4)
    for parameter in model.q_net.parameters():
        parameter.data.zero_()
    model.train(1, 2)
    assert model.replay_buffer.sampler.heard == ([1, 1], [9, 9])


def test_a_head_learns_the_values_of_a_chain():
    env = ScriptedEnv([0, (1, 1, False, False), (2, 4, True, False)])
    settings = {"gamma": 0.5, "n_steps": 1, "train_freq": 1, "epsilon": 1, "batch_size": 32, "learning_rate": 0.01}
    model = small_model(env=env, head={"kind": TwoHotHead, "bins": 11, "limit": 5}, **settings).learn(200)
    np.testing.assert_allclose(model.q_values(np.float32([[0], [1]])), [[3, 3], [4, 4]], atol=0.1)


def test_an_extra_loss_sees_each_head_with_the_masks_and_actions_counted_from_0():
    seen = []

    def watch(batch, q_values):
        seen.append((q_values.shape, batch.illegal.gather(1, batch.actions).any().item(), batch.illegal.sum().item()))
        return conservative(batch, q_values)

    model = small_model(env=MethodMaskEnv(), extra_loss=watch, ensemble=3, head="qr", gradient_steps=2).learn(12)
    assert seen[1:] == [((8, 9), False, 8 * 7)] * 6
    assert weights(model).isfinite().all()


def build(**options):
    return small_model(IMAGE, env=make_vec_env(partial(SavingEnv, IMAGE), 2), buffer_size=20, **options)


@pytest.mark.parametrize(
    "options",
    [
        OWN | {"ensemble": {"heads": 2, "prior_scale": 1}, "noisy": True, "munchausen": True},
        PATHS | {"downscale": 2, "center_frames": True, "augment": True, "precision": "bf16", "bonus": "counts"},
        {"torso": PoolingTorso, "loss": absolute, "head": "iqn", "prioritized": True, "dueling": False},
    ],
    ids=["classes", "paths", "a loss"],
)
def test_they_combine_and_survive_resuming_saving_and_loading(options, tmp_path):
    whole = build(**options).learn(32)
    interrupt(build(**options), tmp_path, 32, 22)
    assert th.equal(weights(build(**options).learn(32, SnapshotCallback(tmp_path, resume=True))), weights(whole))

    whole.save(tmp_path / "model")
    whole.save_replay_buffer(tmp_path / "replay")
    whole.save_weights(tmp_path / "weights")
    loaded, fresh, obs = NDQN.load(tmp_path / "model", whole.env, trust=True), build(**options), IMAGE.sample()
    loaded.load_replay_buffer(tmp_path / "replay")
    fresh.load_weights(tmp_path / "weights")
    assert np.array_equal(loaded.q_values(obs), whole.q_values(obs))
    assert np.array_equal(fresh.q_values(obs), whole.q_values(obs))
    np.testing.assert_equal(*(model.replay_buffer.sampler.state_dict() for model in (loaded, whole)))
    assert all(getattr(loaded, name) == getattr(whole, name) for name in options)


def test_a_class_and_its_path_name_the_same_network(tmp_path):
    model = small_model(head=TwoHotHead)
    model.save(tmp_path / "model")
    model.save_weights(tmp_path / "weights")
    loaded = NDQN.load(tmp_path / "model", head="tests.extensions:TwoHotHead")
    loaded.load_weights(tmp_path / "weights")
    assert th.equal(weights(loaded), weights(model))


def test_another_samplers_state_is_not_loaded(tmp_path):
    small_model(prioritized=True).learn(20).save_replay_buffer(tmp_path / "replay")
    model = small_model(sampler=LeastSeenSampler)
    model.load_replay_buffer(tmp_path / "replay")
    assert vars(model.replay_buffer.sampler).keys() == {"weight", "replays"}


def test_a_loaded_replay_leaves_the_samplers_arguments_alone(tmp_path):
    small_model(sampler=LeastSeenSampler).learn(20).save_replay_buffer(tmp_path / "replay")
    model = small_model(sampler={"kind": LeastSeenSampler, "weight": 7})
    model.load_replay_buffer(tmp_path / "replay")
    assert (model.replay_buffer.sampler.weight, model.replay_buffer.sampler.replays.sum()) == (7, 3 * 8)


@pytest.mark.parametrize("own", [{"head": {"kind": PATHS["head"]}}, {"loss": absolute}])
def test_a_search_leaves_them_alone(own):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    drawn = search_space.sample(study.ask(), 2, 1, {"entry": own | {"sampler": PATHS["sampler"]}})
    assert "gamma" in drawn and not drawn.keys() & {"head", "loss", "prioritized"}


def test_they_work_from_yaml(zoo, tmp_path):
    entry = {"policy": "MlpPolicy", "n_timesteps": 40, "learning_starts": 10, "loss": "tests.extensions.absolute"}
    entry |= PATHS | {"torso": "stable_baselines3.common.torch_layers.FlattenExtractor"}
    entry |= {"head": {"kind": PATHS["head"], "bins": 7}}
    (tmp_path / "own.yml").write_text(yaml.safe_dump({"CartPole-v1": entry}))
    run = zoo("-conf", "own.yml", "--save-replay-buffer") / "CartPole-v1_1"
    model = NDQN.load(run / "CartPole-v1")
    model.load_replay_buffer(run / "replay_buffer.pkl")
    assert (model.q_net.head.size, model.replay_buffer.sampler.replays.sum()) == (7, 8 * 32)


def subclass(base, **members):
    return type("Own", (base,), members)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": dict}, "head must be a subclass of Head"),
        ({"head": "tests.extensions.Nope"}, "head names 'tests.extensions.Nope', which cannot be imported"),
        ({"head": {"kind": TwoHotHead, "atoms": 3}}, "unexpected keyword argument 'atoms'"),
        ({"head": {"kind": TwoHotHead, "bins": 0.5}}, "size of head must be the number of outputs"),
        ({"head": subclass(Head, size=5)}, r"q_values of head.* shape \[4, 3\].* Got shape \[4, 5, 3\]"),
        ({"head": subclass(Head, loss=lambda _, taken, *__: taken)}, "the losses and the TD errors"),
        ({"head": subclass(Head, loss=lambda _, taken: taken)}, r"loss\(taken, target, td_loss\)"),
        ({"torso": th.nn.Identity}, "torso must be a subclass of BaseFeaturesExtractor"),
        ({"torso": subclass(PoolingTorso, forward=lambda own, x: own.conv(x))}, r"\[batch, features_dim\]"),
        ({"sampler": TwoHotHead}, "sampler must be a subclass of Sampler"),
        ({"sampler": subclass(Sampler, draw=lambda *_: [99] * 5)}, "5 whole numbers from 0 to 47"),
        ({"sampler": subclass(Sampler, draw=lambda _, count: [])}, r"draw\(rng, filled, count\)"),
        ({"sampler": subclass(Sampler, weights=lambda *_: 1.0)}, "one for each cell"),
        ({"sampler": subclass(Sampler, state_dict=lambda _: {"seen": deque()})}, "state of sampler cannot be saved"),
        ({"sampler": subclass(Sampler, state_dict=lambda _: {(0, 1): 2})}, "state of sampler cannot be saved"),
        ({"sampler": Sampler, "prioritized": True}, "both choose"),
        ({"sampler": Sampler, "replay_buffer_class": ReplayBuffer}, "takes no sampler"),
        ({"replay_buffer_kwargs": {"sampler": Sampler()}, "prioritized": True}, "has a sampler of its own"),
        ({"loss": th.nn.functional.l1_loss}, "Leave out the mean"),
        ({"loss": lambda values, targets: targets}, "have a gradient"),
        ({"loss": absolute, "head": "c51"}, "c51 head has a loss of its own"),
        ({"loss": "math.pi"}, r"loss must be a function f\(values, targets\)"),
        ({"extra_loss": lambda q_values: q_values}, r"called as f\(batch, q_values\)"),
        ({"extra_loss": lambda batch, q_values: q_values}, r"shape \[4\] for a batch of 4. Got shape \[4, 3\]"),
        ({"extra_loss": lambda batch, q_values: batch.action}, "extra_loss.*failed on a blank batch.*'action'"),
    ],
)
def test_one_of_the_wrong_shape_is_named_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        small_model(IMAGE, **{"torso": PoolingTorso} | options)
