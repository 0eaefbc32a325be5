"""That an update does not wait for a GPU, as far as stand-ins on a CPU can show it."""

from copy import deepcopy

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback
from torch.overrides import TorchFunctionMode

from sb3_ndqn.learning.runner import Runner
from sb3_ndqn.networks.network import Draws
from tests.helpers import small_model, weights
from tests.masked_envs import MethodMaskEnv

CUDA = th.device("cuda")
EVERYTHING = {"noisy": True, "head": "iqn", "munchausen": True, "ensemble": 2, "policy_kwargs": {"net_arch": [4]}}


class Copies(TorchFunctionMode):
    """Leaves on the CPU what is sent to CUDA, and notes whether the copy would have been queued."""

    def __init__(self):
        super().__init__()
        self.pinned, self.queued = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is th.Tensor.pin_memory:
            self.pinned.append(args[0])
            return args[0]
        if function is th.Tensor.to and any(isinstance(each, th.device) and each == CUDA for each in args):
            self.queued.append(bool((kwargs or {}).get("non_blocking")) and any(args[0] is p for p in self.pinned))
            return args[0]
        return function(*args, **kwargs or {})


def test_every_copy_to_the_device_is_queued(monkeypatch):
    model = small_model(env=MethodMaskEnv(), prioritized=True, backend="torch", **EVERYTHING).learn(12)
    model.replay_buffer.device = CUDA
    as_tensors = Draws.as_tensors  # it is given the sample's device, which here stays the CPU
    monkeypatch.setattr(Draws, "as_tensors", lambda draws, _device: as_tensors(draws, CUDA))
    with Copies() as copies:
        model.train(1, 8)
    assert copies.queued == [True] * 15  # six fields, the weights, two masks, and noise and fractions for three passes


def test_an_update_reads_nothing_back(monkeypatch):
    """Tensors on the meta device have no values, so reading one raises."""
    monkeypatch.setattr(th, "is_autocast_enabled", lambda _device: False)  # which does not know that device
    model = small_model(env=MethodMaskEnv(), device="meta", learning_starts=99, **EVERYTHING)
    model.replay_buffer = small_model(env=MethodMaskEnv(), learning_starts=99, ensemble=2).learn(12).replay_buffer
    model.replay_buffer.device = model.device
    model.policy.optimizer = th.optim.Adam(model.q_net.parameters())  # the move to meta replaced the parameters
    model.set_logger(small_model().learn(0).logger)
    model.train(2, 8)
    assert len(model.training_run.metrics) == 2


def lagging_model():
    model = small_model(prioritized=True, backend="torch", gradient_steps=2)
    model.training_run.learner._runner = Runner(model.training_run.player.weights, parallel=False, lags=True)
    return model


def test_on_a_gpu_errors_are_awaited_only_once_the_next_update_is_queued(monkeypatch):
    model, events = lagging_model(), []

    class Stream:
        def record_event(self):
            self.number = events.count("update")
            return self

        def synchronize(self):
            events.append(self.number)

    model.policy.optimizer.register_step_pre_hook(lambda *_: events.append("update"))
    monkeypatch.setattr(th.Tensor, "is_cuda", True)
    monkeypatch.setattr(th.cuda, "current_stream", lambda _device: Stream())
    model.learn(16)
    assert events == ["update", "update", 1, "update", 2, "update", 3, 4]
    assert np.count_nonzero(model.replay_buffer.sampler.state_dict()["weights"] != 1) > 8


@pytest.mark.parametrize("keeps", [True, False])
def test_errors_on_their_way_are_part_of_the_runners_state(keeps):
    model = lagging_model()

    def replace_runner_state(*_):
        runner = model.training_run.learner._runner
        runner.load_state_dict(deepcopy(runner.state_dict()) if keeps else {"reports": [], "published": {}})
        return True

    model.learn(28, ConvertCallback(replace_runner_state))
    assert th.equal(weights(model), weights(lagging_model().learn(28))) is keeps
