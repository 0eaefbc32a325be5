"""Which backend runs, and that the kernels obey what users do to the torch side."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_ndqn import NDQN
from sb3_ndqn.config.options import DEFAULT
from sb3_ndqn.learning import fused
from sb3_ndqn.native import engine
from sb3_ndqn.networks.heads import HEADS, Head
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from tests.extensions import TwoHotHead
from tests.helpers import IMAGE, MIXED, VECTOR, NoiseEnv, python, small_model, weights

SMOOTH = {"learning_rate": 1e-3, "policy_kwargs": {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-3}}}


def no_loss(batch, q_values):
    return 0 * q_values.sum(dim=1)


@pytest.mark.parametrize(
    ("space", "options", "named"),
    [
        (VECTOR, {"torso": "mlp", "ensemble": {"prior_scale": 1}}, "prior"),
        (VECTOR, {"compile": True}, "compile"),
        (VECTOR, {"precision": "bf16"}, "bf16"),
        (VECTOR, {"policy_kwargs": {"activation_fn": nn.Tanh}}, "Tanh"),
        (VECTOR, {"policy_kwargs": {"optimizer_class": th.optim.SGD}}, "SGD"),
        (VECTOR, {"policy_kwargs": {"optimizer_kwargs": {"amsgrad": True}}}, "amsgrad"),
        (IMAGE, {"torso": "impala"}, "ImpalaTorso"),
        (MIXED, {}, "images within a Dict"),
    ],
)
def test_what_the_kernels_lack_goes_to_torch_or_is_refused_by_name(space, options, named):
    assert small_model(space, **options).backend_in_use == "torch"
    with pytest.raises(ValueError, match=f"backend='native' cannot be used.*{named}.*backend='auto'"):
        small_model(space, backend="native", **options)


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({}, "Using the native backend"),
        ({"backend": "torch"}, "Using the torch backend, as backend is 'torch'"),
        ({"ensemble": {"prior_scale": 1}}, "Using the torch backend, as the kernels lack the prior of ensemble"),
    ],
)
def test_the_log_says_once_which_backend_and_why(options, line, capsys):
    small_model(verbose=1, **options).learn(20)
    assert [each for each in capsys.readouterr().out.splitlines() if "backend" in each] == [line]


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({}, 3),
        ({"head": "qr", "noisy": True, "ensemble": 2}, 3),
        ({"extra_loss": no_loss}, 0),
        ({"head": TwoHotHead}, 0),
        ({"head": "iqn", "double": False}, 0),
    ],
)
def test_the_fused_step_takes_only_what_it_knows(options, calls, monkeypatch):
    seen = []
    monkeypatch.setattr(engine.NativeEngine, "fused_updates", lambda *_: seen.append(True))
    assert (small_model(backend="native", **options).learn(20).backend_in_use, len(seen)) == ("native", calls)


@pytest.mark.parametrize(
    ("unknown", "value", "is_fused"),
    [("conservative", 0.0, True), ("conservative", 0.5, False), ("double", True, False), ("double", False, False)],
)
def test_an_option_that_the_fused_step_does_not_know_must_be_off_by_default(unknown, value, is_fused, monkeypatch):
    monkeypatch.setattr(fused, "_ALLOWED", fused._ALLOWED - {unknown})
    assert fused.is_fusable(DEFAULT.changed(**{unknown: value})) is is_fused


def freeze(model):
    model.q_net.q_net.value.requires_grad_(False)


def replace_activation(model):
    model.q_net.q_net.advantage[1] = nn.Tanh()


def replace_layer(model):
    for network in (model.q_net, model.q_net_target):
        network.q_net.advantage[2] = nn.Linear(8, 3)
    model.policy.optimizer = th.optim.Adam(model.q_net.parameters(), eps=1e-3)


def replace_optimizer(model):
    model.policy.optimizer = th.optim.SGD(model.q_net.parameters(), momentum=0.9)


def hook_module(model):
    model.q_net.q_net.advantage.register_forward_hook(lambda _, __, output: -output)


def hook_target(model):
    model.q_net_target.q_net.value.register_forward_hook(lambda _, __, output: output + 5)


def hook_gradient(model):
    model.q_net.q_net.value[0].weight.register_hook(th.neg)


def hook_optimizer(model):
    model.policy.optimizer.register_step_post_hook(lambda *_: model.q_net.q_net.value[0].bias.data.mul_(0.5))


def override_forward(model):
    model.q_net.q_net.advantage[1].forward = th.tanh


def edit_weights(model):
    model.q_net.q_net.advantage[2].weight.data.mul_(-3)
    model.q_net_target.q_net.value[2].bias.detach().numpy()[:] = 4


def swap_storage(model):
    th.nn.utils.vector_to_parameters(th.randn(weights(model).numel() // 2), model.q_net.parameters())


def load_weights(model):
    model.set_parameters(small_model(seed=5, backend="torch", **SMOOTH).learn(30).get_parameters())


def swap_gradients(model):
    for parameter in model.q_net.parameters():
        parameter.grad.data = parameter.grad.data.clamp(-1, 1)
    load_weights(model)


def change_class(model):
    model.q_net.q_net.advantage[1].__class__ = nn.Tanh


def reset_moments(model):
    model.policy.optimizer.state.clear()


def change_settings(model):
    model.policy.optimizer.param_groups[0]["betas"] = (0.2, 0.5)
    model.gamma, model.n_steps, model.double, model.max_grad_norm, model.batch_size = 0.5, 1, False, 0.1, 21


TO_TORCH = [freeze, replace_activation, replace_optimizer, override_forward, change_class]
TO_TORCH += [hook_module, hook_target, hook_gradient, hook_optimizer]
STILL_NATIVE = [replace_layer, edit_weights, swap_storage, swap_gradients, load_weights, reset_moments, change_settings]


@pytest.mark.parametrize(
    "options", [{}, {"parallel": True}, {"extra_loss": no_loss}], ids=["fused", "parallel", "general"]
)
@pytest.mark.parametrize("change", TO_TORCH + STILL_NATIVE)
def test_a_change_between_steps_has_the_effect_that_it_has_on_torch(change, options):
    def train(backend, change):
        model = small_model(backend=backend, exploration_initial_eps=0.05, **SMOOTH, **options)

        def on_step(*_):
            if model.num_timesteps == 30:
                th.manual_seed(0)
                change(model)
            return True

        return model.learn(60, ConvertCallback(on_step))

    reference, model, unchanged = train("torch", change), train("auto", change), train("auto", id)
    assert model.backend_in_use == ("torch" if change in TO_TORCH else "native")
    assert model.env.envs[0].unwrapped.actions == reference.env.envs[0].unwrapped.actions
    assert th.allclose(weights(model), weights(reference), atol=2e-6)
    assert not th.allclose(weights(model), weights(unchanged), atol=1e-4)


def test_an_assignment_that_would_leave_the_native_backend_is_refused():
    model = small_model(spaces.Box(0, 1, (2, 5, 5)), backend="native", torso={"kind": "nature", "convs": [[2, 3, 1]]})
    with pytest.raises(ValueError, match="backend='native' cannot be used"):
        model.augment = True


def test_native_warns_when_it_has_to_give_way_and_returns_when_it_can():
    model = small_model(backend="native")
    handle = model.q_net.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="torch backend, as the kernels lack the hook on q_net"):
        model.learn(20)
    handle.remove()
    assert model.backend_in_use == "native"


def test_predict_sees_an_edit_of_a_layers_setting():
    model, obs = small_model(torso="mlp"), np.random.default_rng(0).normal(0, 3, (100, 3)).astype(np.float32)
    before = model.predict(obs, deterministic=True)[0]
    model.q_net.features_extractor.linear[1].eps = 1000.0
    wanted = model.q_net(th.from_numpy(obs)).argmax(dim=1).tolist()
    assert model.predict(obs, deterministic=True)[0].tolist() == wanted != before.tolist()


def test_predict_sees_each_change_at_once():
    model, obs = small_model(dueling=False), np.zeros(3, np.float32)
    for action in (0, 2):
        model.q_net.q_net[-1].bias.data[action] += 100 * (action + 1)
        assert model.predict(obs, deterministic=True)[0] == action
    model.q_net.register_forward_hook(lambda _, __, output: output + th.tensor([0, 1e6, 0]))
    assert model.predict(obs, deterministic=True)[0] == 1


@pytest.mark.parametrize("space", [VECTOR, IMAGE, spaces.Discrete(5), spaces.Dict(a=VECTOR, b=spaces.Discrete(2))])
def test_predict_gives_torchs_actions_in_torchs_shapes(space):
    native, reference = (small_model(space, backend=backend) for backend in ("native", "torch"))
    space.seed(0)
    singles = [space.sample() for _ in range(3)]
    is_dict = isinstance(space, spaces.Dict)
    batch = {key: np.stack([each[key] for each in singles]) for key in space} if is_dict else np.stack(singles)
    for obs in (*singles, batch):
        found, wanted = (model.predict(obs, deterministic=True)[0] for model in (native, reference))
        assert (type(found), found.dtype, found.tolist()) == (type(wanted), wanted.dtype, wanted.tolist())


def test_predict_goes_through_a_replaced_policy_or_conversion():
    model, observations = small_model(), np.random.default_rng(0).normal(0, 30, (50, 3)).astype(np.float32)
    model.policy = small_model(seed=1).policy
    for _ in range(2):
        assert np.array_equal(*(each.predict(observations, deterministic=True)[0] for each in (model, model.policy)))
        model.policy.obs_to_tensor = lambda obs: (-th.from_numpy(obs), True)


class Graph(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.register_buffer("links", th.eye(3).to_sparse())
        self.flatten = nn.LazyLinear(3)


def test_an_extractor_with_sparse_and_lazy_tensors_trains_on_torch():
    options = {"policy_kwargs": {"features_extractor_class": Graph}, "target_update_interval": 1000}
    assert small_model(**options).learn(20).backend_in_use == "torch"


def test_a_buffer_that_drops_rows_trains_as_on_torch():
    class Picky(CompressedReplayBuffer):
        def gather(self, rows, envs, env=None):
            return super().gather(rows[4:], envs[4:], env)

    models = [small_model(backend=each, replay_buffer_class=Picky, gradient_steps=4) for each in ("auto", "torch")]
    assert th.allclose(*(weights(model.learn(20)) for model in models), atol=1e-6)


def test_several_threads_may_predict_at_once():
    model, observations = small_model(), np.random.default_rng(0).normal(0, 30, (400, 3)).astype(np.float32)
    expected = model.q_values(observations).argmax(axis=1).tolist()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda obs: model.predict(obs, deterministic=True)[0], observations)) == expected
    assert len(set(expected)) > 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(cloudpickle.dumps(model))])
@pytest.mark.parametrize("options", [{}, {"recurrent": True, "extra_loss": no_loss}], ids=["fused", "recurrent"])
def test_a_copy_trains_its_own_weights(duplicate, options):
    model = small_model(**options).learn(30)
    before, twin = weights(model), duplicate(model)
    twin.learn(20, reset_num_timesteps=False)
    assert th.equal(weights(model), before) and not th.equal(weights(twin), before)


@pytest.mark.parametrize("backends", [("native", "torch"), ("torch", "native")])
def test_a_run_changes_backend_at_a_load(backends, tmp_path):
    model = small_model(backend=backends[0], **SMOOTH).learn(40)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    results = []
    for backend in backends:
        loaded = NDQN.load(tmp_path / "model", NoiseEnv(), backend=backend)
        loaded.load_replay_buffer(tmp_path / "replay")
        results.append(weights(loaded.learn(20, reset_num_timesteps=False)))
        assert loaded.backend_in_use == backend
    assert th.allclose(*results, atol=2e-6) and not th.allclose(results[0], weights(model), atol=1e-4)


@pytest.mark.parametrize("extra_loss", [None, no_loss])
def test_dense_images_stay_with_the_kernels(extra_loss, monkeypatch):
    model = small_model(IMAGE, backend="native", extra_loss=extra_loss)
    before = weights(model)
    monkeypatch.delattr(nn.functional, "conv2d")
    assert not th.equal(weights(model.learn(20)), before)


@pytest.mark.parametrize("options", [{}, {"head": "c51"}, {"head": "qr", "noisy": True}, {"recurrent": True}], ids=str)
def test_a_nan_reaches_the_loss(options):
    model = small_model(backend="native", **options).learn(20)
    model.q_net.q_net.value[0].weight.data[0, 0] = th.nan
    with pytest.raises(ValueError, match="diverged"):
        model.learn(20, reset_num_timesteps=False)


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    code = """
import numpy as np
from numba.core import caching
def refuse(self):
    raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse  # file modes do not stop root
from sb3_ndqn.native.kernels.pixels import shrink
shrink(np.uint8([[[1, 2], [3, 4]]]), small := np.zeros((1, 1), np.uint8), np.zeros(2, np.int32))
print(small.item(), type(shrink._cache).__name__)
"""
    result = python("-c", code, cwd=tmp_path)
    assert result.stdout.split() == ["3", "NullCache"] and "is compiling its kernels" in result.stderr


def test_a_new_built_in_head_keeps_its_own_loss(monkeypatch):
    class Still(Head):
        def loss(self, taken, target, td_loss):
            return taken * 0, taken.detach()

    monkeypatch.setitem(HEADS, "scalar", Still)
    model = small_model(backend="native")
    before = weights(model)
    assert th.equal(weights(model.learn(20)), before) and model._n_updates > 0
