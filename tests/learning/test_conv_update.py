"""One update of a convolutional network, against plain float64 NumPy that shares no code with the package."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ndqn import NDQN

SHAPE, ACTIONS, STEPS, BATCH = (2, 12, 16), 3, 7, 64
TERMINAL_STEP, TIME_LIMIT_STEP = 3, 5
GAMMA, RATE, MAX_NORM = 0.9, 0.01, 0.05
COMPACT = {
    "torso": {"kind": "compact", "convs": [[3, 2, 2], [2, 2, 1]], "features_dim": 5},
    "n_steps": 3,
    "double": True,
    "dueling": True,
    "downscale": 2,
    "center_frames": True,
}
NATURE = {
    "torso": {"kind": "nature", "convs": [[2, 4, 4], [2, 2, 1], [2, 2, 1]]},
    "policy_kwargs": {"net_arch": [5]},
    "n_steps": 1,
    "double": False,
    "dueling": False,
    "downscale": 1,
    "center_frames": False,
}


class Transition(NamedTuple):
    image: np.ndarray
    action: int
    reward: float
    next_image: np.ndarray
    terminated: bool
    truncated: bool


class RecordingEnv(gym.Env):
    observation_space = spaces.Box(0, 255, SHAPE, np.uint8)
    action_space = spaces.Discrete(ACTIONS)

    def __init__(self):
        self.rng, self.transitions = np.random.default_rng(0), []

    def reset(self, *, seed=None, options=None):
        self.image = self.rng.integers(256, size=SHAPE, dtype=np.uint8)
        return self.image, {}

    def step(self, action):
        image, (next_image, _) = self.image, self.reset()
        reward, step = self.rng.normal(), len(self.transitions)
        ends = step == TERMINAL_STEP, step == TIME_LIMIT_STEP
        self.transitions.append(Transition(image, int(action), reward, next_image, *ends))
        return next_image, reward, *ends, {}


def shrunk(image, factor):
    small = np.zeros((SHAPE[0], SHAPE[1] // factor, SHAPE[2] // factor))
    for c, y, x in np.ndindex(small.shape):
        small[c, y, x] = int(image[c, y * factor : (y + 1) * factor, x * factor : (x + 1) * factor].mean() + 0.5)
    return small


def convolved(image, kernels, biases, stride):
    side = kernels.shape[-1]
    result = np.zeros((len(kernels), *((length - side) // stride + 1 for length in image.shape[1:])))
    for y, x in np.ndindex(result.shape[1:]):
        patch = image[:, y * stride : y * stride + side, x * stride : x * stride + side]
        result[:, y, x] = (kernels * patch).sum(axis=(1, 2, 3)) + biases
    return result


def q_values(net, pixels, settings):
    def layer(name):
        return net[f"{name}.weight"], net[f"{name}.bias"]

    def linear(name, inputs):
        weight, bias = layer(name)
        return weight @ inputs + bias

    x = (pixels - net["inputs.centering.background"][0]) / 64 if settings["center_frames"] else pixels / 255
    for index, (_, _, stride) in enumerate(settings["torso"]["convs"]):
        x = np.maximum(convolved(x, *layer(f"features_extractor.convs.{2 * index}"), stride), 0)
    x = x.transpose(1, 2, 0).flatten()
    if settings["torso"]["kind"] == "nature":
        return linear("q_net.2", np.maximum(linear("q_net.0", x), 0))
    x = linear("features_extractor.linear.0", x)
    gain, shift = layer("features_extractor.linear.1")
    x = np.maximum(gain * (x - x.mean()) / np.sqrt(x.var() + 1e-5) + shift, 0)
    advantages = linear("q_net.advantage.0", x)
    return linear("q_net.value.0", x) + advantages - advantages.mean()


def td_target(transitions, online, target, settings):
    """For the first of `transitions`."""
    total, discount = 0.0, 1.0
    for last in transitions[: settings["n_steps"]]:
        total, discount = total + discount * last.reward, discount * GAMMA
        if last.terminated:
            return total
        if last.truncated:
            break
    pixels = shrunk(last.next_image, settings["downscale"])
    choice = q_values(online if settings["double"] else target, pixels, settings).argmax()
    return total + discount * q_values(target, pixels, settings)[choice]


def central_differences(function, array, step=1e-6):
    gradient = np.zeros(array.shape)
    for index in np.ndindex(array.shape):
        middle = array[index]
        for sign in (1, -1):
            array[index] = middle + sign * step
            gradient[index] += sign * function() / (2 * step)
        array[index] = middle
    return gradient


def as_float64(network):
    return {name: tensor.double().numpy() for name, tensor in network.state_dict().items()}


def adam_moments(model):
    states = model.get_parameters()["policy.optimizer"]["state"]
    return {
        name: [states[index][key].double().numpy() for key in ("exp_avg", "exp_avg_sq")]
        for index, (name, _) in enumerate(model.q_net.named_parameters())
    }


def after_one_update(settings):
    """A model whose two networks are unrelated, and the steps that it took. Adam's first step would be just a sign."""
    env, generator = RecordingEnv(), th.Generator().manual_seed(1)
    common = {"gamma": GAMMA, "learning_rate": RATE, "max_grad_norm": MAX_NORM, "learning_starts": STEPS}
    model = NDQN("CnnPolicy", env, train_freq=1, precision="fp32", device="cpu", seed=0, **common, **settings)
    with th.no_grad():
        for parameter in model.policy.parameters():
            parameter.copy_(0.05 + 0.4 * th.randn(parameter.shape, generator=generator))
    model.learn(STEPS).train(1, BATCH)
    return model, env.transitions


def steps_of_the_next_batch(settings, images):
    twin, _ = after_one_update(settings)
    sampled = twin.replay_buffer.sample(BATCH).observations.numpy()
    return [[np.array_equal(image, row) for image in images].index(True) for row in sampled]


@pytest.mark.parametrize("settings", [COMPACT, NATURE], ids=["compact", "nature"])
def test_an_update_equals_one_worked_out_in_numpy(settings):
    model, transitions = after_one_update(settings)
    online, target, moments = as_float64(model.q_net), as_float64(model.q_net_target), adam_moments(model)
    images = [shrunk(transition.image, settings["downscale"]) for transition in transitions]
    shares = np.bincount(steps_of_the_next_batch(settings, images), minlength=STEPS) / BATCH
    targets = np.array([td_target(transitions[step:], online, target, settings) for step in range(STEPS)])

    def errors():
        taken = [q_values(online, image, settings)[t.action] for image, t in zip(images, transitions, strict=True)]
        return np.abs(taken - targets)

    def huber_loss():
        return shares @ [error**2 / 2 if error < 1 else error - 0.5 for error in errors()]

    gradients = {name: central_differences(huber_loss, online[name]) for name in moments}
    norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))

    other_rule = settings | {"double": not settings["double"]}
    assert shares.all(), "every way for a return to end should be in the batch"
    assert errors().min() < 1 < errors().max(), "both parts of the Huber loss should be used"
    assert any(td_target(transitions[s:], online, target, other_rule) != targets[s] for s in range(STEPS))
    assert all(gradient.any() for gradient in gradients.values())
    assert norm > MAX_NORM

    model.train(1, BATCH)
    new_moments, new_online = adam_moments(model), as_float64(model.q_net)
    for name, (mean, square) in moments.items():
        gradient = gradients[name] * MAX_NORM / norm
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        move = -RATE * mean / (1 - 0.9**2) / (np.sqrt(square / (1 - 0.999**2)) + 1e-8)
        np.testing.assert_allclose(new_moments[name][0], mean, rtol=1e-4, atol=1e-8, err_msg=name)
        np.testing.assert_allclose(new_moments[name][1], square, rtol=1e-3, atol=1e-15, err_msg=name)
        np.testing.assert_allclose(new_online[name] - online[name], move, atol=RATE * 1e-3, err_msg=name)
    np.testing.assert_equal(as_float64(model.q_net_target), target)


def test_both_networks_subtract_the_mean_image_of_the_warm_up():
    model, transitions = after_one_update(COMPACT)
    mean = np.mean([shrunk(transition.image, 2) for transition in transitions], axis=0)
    for network in (model.q_net, model.q_net_target):
        # It is the mean of a sample. Single images stray from it by some 35 grey levels.
        np.testing.assert_allclose(as_float64(network)["inputs.centering.background"][0], mean, atol=5)
