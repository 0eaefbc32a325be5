from copy import deepcopy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn, tensor

from sb3_ndqn import NDQN, MlpPolicy
from sb3_ndqn.learning.engine import uses_bf16
from sb3_ndqn.learning.objective import Objective, Passes
from sb3_ndqn.learning.targets import greedy_backup
from sb3_ndqn.networks.losses import TDLoss
from sb3_ndqn.networks.q_network import QNetwork
from tests.helpers import IMAGE, MIXED, VECTOR, NoiseEnv, ScriptedEnv, small_model, weights


def constant_q(network, values):
    network.load_state_dict({"q_net.0.weight": th.zeros(2, 1), "q_net.0.bias": tensor(values)})


def first_update(episode, online, target, **kwargs):
    """The log of one update on the episode's first transition, with Q-values that ignore the observation."""
    settings = {"gamma": 0.5, "dueling": False, "learning_starts": 99, "train_freq": 1} | kwargs
    model = NDQN("MlpPolicy", ScriptedEnv(episode), policy_kwargs={"net_arch": []}, **settings).learn(len(episode) - 1)
    constant_q(model.q_net, online)
    constant_q(model.q_net_target, target)
    buffer = model.replay_buffer
    buffer.actions[:] = 0
    buffer.sample = lambda *_, **__: buffer.gather(np.array([0]), np.array([0]))
    model.train(1, 1)
    return model.logger.name_to_value


@pytest.mark.parametrize(("terminated", "target"), [(False, 4), (True, 2)])
def test_a_time_limit_bootstraps_and_a_termination_does_not(terminated, target):
    log = first_update([0, (0, 1, False, False), (0, 2, terminated, not terminated)], [0.0, 0.0], [8.0, 8.0])
    assert log["train/td_error"] == target


@pytest.mark.parametrize(("double", "target"), [(True, 1.5), (False, 5)])
def test_the_double_target(double, target):
    log = first_update([0, (0, 0, False, False)], [1.0, 2.0], [10.0, 3.0], double=double, loss="mse")
    assert (log["train/td_error"], log["train/loss"], log["train/mean_max_q"]) == (target - 1, (target - 1) ** 2, 2)


def test_backups_are_per_row():
    online, target = tensor([[1.0, 2.0], [5.0, 0.0]]), tensor([[10.0, 3.0], [4.0, 6.0]])
    assert greedy_backup(online, target).tolist() == [3, 4]
    assert greedy_backup(target, target).tolist() == [10, 6]


@pytest.mark.parametrize(
    ("kind", "delta", "losses"), [("huber", 1, [0.125, 2.5]), ("huber", 2, [0.125, 4]), ("mse", 1, [0.25, 9])]
)
def test_losses(kind, delta, losses):
    assert TDLoss(kind, delta)(tensor([0.5, -3.0]), th.zeros(2)).tolist() == losses


@pytest.mark.parametrize("max_grad_norm", [10, 0.01])
@pytest.mark.parametrize(
    ("space", "policy_kwargs"),
    [
        (VECTOR, {"optimizer_kwargs": {"eps": 1e-3}}),  # a large epsilon makes Adam feel the clipping
        (VECTOR, {"optimizer_class": th.optim.RMSprop, "activation_fn": nn.Tanh}),
        (IMAGE, {"optimizer_kwargs": {"eps": 1e-3}}),
        (MIXED, {"optimizer_kwargs": {"eps": 1e-3}}),
    ],
)
def test_with_the_extras_off_an_update_equals_sb3s(space, policy_kwargs, max_grad_norm):
    shared = {"policy_kwargs": policy_kwargs, "max_grad_norm": max_grad_norm, "learning_rate": 1e-3}
    theirs = small_model(space, DQN, **shared).learn(28)
    ours = small_model(space, n_steps=1, double=False, dueling=False, precision="fp32", **shared)
    ours.set_parameters(deepcopy(theirs.get_parameters()))
    before, batch = weights(theirs), theirs.replay_buffer.sample(8)
    for model in (ours, theirs):
        model.set_logger(Logger(None, []))
        model.replay_buffer.sample = lambda *_, **__: batch
        model.train(2, 8)
    change = weights(theirs) - before
    assert (weights(ours) - before - change).norm() < 2e-3 * change.norm()
    assert ours.logger.name_to_value["train/loss"] == pytest.approx(theirs.logger.name_to_value["train/loss"], rel=1e-4)


@pytest.mark.parametrize(("tau", "expected"), [(1.0, [8, 4]), (0.25, [2, 4])])
def test_tau_and_the_target_interval_count_env_steps(tau, expected):
    env = ScriptedEnv([0, (0, 0, True, False)])
    settings = {"dueling": False, "policy_kwargs": {"net_arch": []}, "train_freq": 1}
    model = NDQN("MlpPolicy", env, tau=tau, target_update_interval=3, **settings)
    constant_q(model.q_net, [8.0, 4.0])
    constant_q(model.q_net_target, [0.0, 4.0])
    assert model.learn(2).q_net_target(th.zeros(1, 1)).tolist() == [[0, 4]]
    assert model.learn(1, reset_num_timesteps=False).q_net_target(th.zeros(1, 1)).tolist() == [expected]


class Normalizing(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)
        self.norm = nn.BatchNorm1d(3)

    def forward(self, obs):
        return self.norm(obs)


def test_batch_statistics_see_each_batch_once_and_reach_the_target():
    model = small_model(policy_kwargs={"features_extractor_class": Normalizing}).learn(32)
    online, target = model.q_net.features_extractor.norm, model.q_net_target.features_extractor.norm
    assert online.num_batches_tracked == model._n_updates == 6
    model.gradient_steps = 0
    model.learn(16, reset_num_timesteps=False)
    assert th.equal(online.running_mean, target.running_mean)
    assert online.running_mean.any()


def test_bf16_follows_fp32_and_sees_changes_to_the_target():
    space = spaces.Box(0, 255, (1, 36, 36), np.uint8)
    exact, rounded = (small_model(space, precision=name).learn(16) for name in ("fp32", "bf16"))
    batch, losses = exact.replay_buffer.sample(8), []
    for shift in (0.0, 5.0):
        parameters = exact.get_parameters()
        parameters["policy"]["q_net_target.q_net.value.0.bias"] += shift
        parameters["policy"]["q_net_target.q_net.value.2.bias"] += shift
        for model in (rounded, exact):
            model.set_parameters(deepcopy(parameters))
            model.replay_buffer.sample = lambda *_, **__: batch
            model.train(1, 8)
            losses.append(model.logger.name_to_value["train/loss"])
    assert losses[0] != losses[1]
    assert losses[::2] == pytest.approx(losses[1::2], rel=0.03)
    assert abs(losses[2] - losses[0]) > 0.5
    assert {parameter.dtype for parameter in rounded.policy.parameters()} == {th.float32}


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_busy_images_train_in_fp32_on_a_cpu(backend):
    models = (small_model(IMAGE, backend=backend, precision=name).learn(16) for name in ("auto", "fp32"))
    assert th.equal(*map(weights, models))


@pytest.mark.parametrize(
    ("hardware", "layer", "expected"),
    [(True, th.nn.Conv2d(1, 1, 1), True), (False, th.nn.Conv2d(1, 1, 1), False), (True, th.nn.Linear(1, 1), False)],
)
def test_auto_precision_on_a_gpu(monkeypatch, hardware, layer, expected):
    monkeypatch.setattr(th.cuda, "is_bf16_supported", lambda including_emulation: hardware)
    assert uses_bf16("auto", th.device("cuda"), layer) is expected


def test_a_compiled_model_learns_the_same_and_loads_anywhere(monkeypatch, tmp_path):
    real_compile = th.compile
    monkeypatch.setattr(th, "compile", lambda f, mode: real_compile(f, backend="aot_eager", fullgraph=True))
    compiled = small_model(compile=True).learn(40)
    th.testing.assert_close(weights(compiled), weights(small_model().learn(40)))
    compiled.save(tmp_path / "model")
    assert th.equal(weights(NDQN.load(tmp_path / "model", compile=False)), weights(compiled))


def test_each_network_of_a_process_is_compiled_or_a_warning_says_that_it_is_not(monkeypatch):
    graphs, real_compile = [], th.compile

    def counting(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(th, "compile", lambda f, mode: real_compile(f, backend=counting))
    monkeypatch.setattr("torch._dynamo.config.recompile_limit", 1)  # so that the second network stands for the ninth
    for count, net_arch in enumerate(([], [2]), 1):
        model = small_model(compile=True, dueling=False, double=False, policy_kwargs={"net_arch": net_arch}).learn(12)
        assert len(graphs) == count
    with pytest.warns(UserWarning, match="compile=True has no effect"):
        model.train(1, batch_size=3)


def test_a_network_with_its_own_forward_is_trained_through_it():
    class Shifted(QNetwork):
        def forward(self, obs):
            return super().forward(obs) + 100

    class Policy(MlpPolicy):
        def make_q_net(self):
            return Shifted(**self._update_features_extractor(self.net_args))

    model = NDQN(Policy, ScriptedEnv([0, (0, 0, True, False)]), learning_starts=0).learn(4)
    assert model.logger.name_to_value["train/td_error"] == pytest.approx(100, abs=1)


def test_an_extractor_may_change_its_input_in_place():
    def trained(shift):
        class Shifting(BaseFeaturesExtractor):
            def __init__(self, space):
                super().__init__(space, 3)

            def forward(self, obs):
                return shift(obs, 5)

        return weights(small_model(policy_kwargs={"features_extractor_class": Shifting}).learn(40))

    assert th.equal(trained(th.Tensor.sub_), trained(th.sub))


@pytest.mark.parametrize("options", [{}, {"head": {"kind": "c51", "v_max": 10}}, {"munchausen": True}])
def test_batches_prepared_together_teach_what_they_would_apart(options):
    together, apart = (small_model(learning_starts=99, learning_rate=0.01, **options).learn(60) for _ in range(2))
    drawn = deepcopy(apart.replay_buffer).sample(24)
    parts = (type(drawn)(*(field[start : start + 8] for field in drawn)) for start in (0, 8, 16))
    apart.replay_buffer.sample = lambda *_, **__: next(parts)
    before = weights(together)
    for model in (together, apart):
        model.train(3, 8)
    assert th.allclose(weights(together), weights(apart), atol=1e-5)
    assert (weights(together) - before).abs().max() > 0.02  # more than two steps of Adam can move a weight


def test_iqn_without_double_chooses_by_other_fractions_than_it_values_by():
    model = small_model(head="iqn", double=False).learn(20)
    sample, target = model.training_run.replay.draw(4), model.q_net_target
    passes = Passes(None, lambda draws: target.outputs(sample.next_observations, draws))
    lesson = Objective(model.training_run.config, model.q_net).lesson(sample, passes, np.random.default_rng(0))
    assert th.allclose(lesson.target_chooser.mean(dim=1), target(sample.next_observations))


def test_a_torsos_small_output_layer_keeps_its_noise():
    layer = small_model(IMAGE, torso="compact", noisy=True, dueling=False).q_net.q_net[-1]
    assert th.allclose(layer.weight_sigma, tensor(0.5 / layer.in_features**0.5))


def test_shifting_a_grid_with_channels_last_is_refused():
    with pytest.raises(ValueError, match="channels first"):
        NDQN("MlpPolicy", NoiseEnv(spaces.Box(0, 1, (10, 10, 4), bool)), augment={"shift": 1})
