"""The kernels against torch, on seeded random networks and batches."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numba
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_ndqn import NDQN
from sb3_ndqn.native import evaluator, records, team
from sb3_ndqn.native.inputs import RowMaker, find_background
from sb3_ndqn.native.kernels import dots, products
from tests.extensions import TwoHotHead
from tests.helpers import VECTOR, NoiseEnv, policy_for, small_model, weights
from tests.learning.test_logged_losses import show

SIZES = [1, 3, 15, 16, 17, 31, 48, 64, 65, 100, 130]  # around the widths of vectors and tiles
WIDE = {"policy_kwargs": {"net_arch": [200, 150]}}


class SpritesEnv(NoiseEnv):
    """A fixed image, with a share of its pixels changed at each step."""

    def __init__(self, shape, actions, density):
        super().__init__(spaces.Box(0, 255, shape, np.uint8), actions)
        self.background, self.density = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8), density

    def _observe(self):
        noise = self.np_random.integers(256, size=self.background.shape, dtype=np.uint8)
        return np.where(self.np_random.random(noise.shape) < self.density, noise, self.background)


class Masked(gym.Wrapper):
    def action_masks(self):
        flags = np.random.default_rng(self.unwrapped.steps).random(self.action_space.n) < 0.5
        flags[self.unwrapped.steps % len(flags)] = True
        return flags


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_options(rng):
    optimizer = pick(rng, [{}, {"weight_decay": 0.1}, {"betas": (0.5, 0.9)}])
    return {
        "double": pick(rng, [False, True]),
        "dueling": pick(rng, [False, True]),
        "n_steps": pick(rng, [1, 3]),
        "loss": pick(rng, ["huber", "mse"]),
        "huber_delta": pick(rng, [0.3, 1.0]),
        "prioritized": pick(rng, [False, True]),
        "reward_scale": pick(rng, [1, 3]),
        "reward_clip": pick(rng, [None, 0.5]),
        "max_grad_norm": pick(rng, [0.1, 10]),
        "tau": pick(rng, [1.0, 0.3]),
        "batch_size": pick(rng, SIZES),
        "policy_kwargs": {
            "net_arch": [pick(rng, SIZES) for _ in range(rng.integers(3))],
            "optimizer_class": pick(rng, [th.optim.Adam, th.optim.AdamW]),
            # With a small eps, Adam would blow up the rounding of gradients that are all but 0.
            "optimizer_kwargs": {"eps": 1e-3, **optimizer},
        },
    }


def twins(make_env, options):
    """A model for each backend, with the same weights and replay, and a target that differs from the online network."""
    models = []
    for backend in ("torch", "native"):
        env = make_env()
        settings = {"learning_rate": 1e-3, "learning_starts": 100, "seed": 0, "precision": "fp32"} | options
        model = NDQN(policy_for(env.observation_space), env, backend=backend, **settings).learn(40)
        model.set_logger(Logger(None, []))
        th.manual_seed(1)
        for parameter in model.policy.parameters():
            parameter.data += 0.02 * th.randn(parameter.shape)
        models.append(model)
    return models


def assert_close(found, wanted, what):
    found, wanted = (th.cat([th.as_tensor(part).detach().flatten() for part in each]) for each in (found, wanted))
    assert wanted.abs().max() > 0, what
    assert (found - wanted).abs().max() <= 2e-4 * wanted.abs().max(), what


def assert_twins_agree(reference, native):
    start = [parameter.detach().clone() for parameter in reference.q_net.parameters()]
    for updates in (1, 3):
        for model in (reference, native):
            model.train(updates, model.batch_size)
            model.training_run.learner.sync_target()
        for key in ("train/loss", "train/mean_max_q", "train/td_error"):
            assert native.logger.name_to_value[key] == pytest.approx(reference.logger.name_to_value[key], 1e-3, 1e-6)
        assert_close(*([each.grad for each in model.q_net.parameters()] for model in (native, reference)), "gradients")
    for name in ("q_net", "q_net_target"):
        ends = (getattr(model, name).parameters() for model in (native, reference))
        assert_close(*([end - first for end, first in zip(own, start, strict=True)] for own in ends), name)
    for key in ("exp_avg", "exp_avg_sq", "step"):
        states = (model.policy.optimizer.state.values() for model in (native, reference))
        assert_close(*([state[key] for state in own] for own in states), key)
    if reference.prioritized:
        assert_close(*([m.replay_buffer.sampler.state_dict()["weights"]] for m in (native, reference)), "priorities")
    stored = native.replay_buffer.gather(np.arange(9), np.zeros(9, int)).observations
    batch = {key: part.numpy() for key, part in stored.items()} if isinstance(stored, dict) else stored.numpy()
    if native.recurrent:
        states = th.randn(9, 2 * native.recurrent["size"])
        found = evaluator.Evaluator().step(native.q_net, batch, states.numpy(), np.random.default_rng(0))
        for values, wanted in zip(found, native.q_net.step(stored, states, np.random.default_rng(0)), strict=True):
            assert_close([values], [wanted], "acting")
    else:
        values = evaluator.Evaluator().by_head(native.q_net, batch, np.random.default_rng(0))
        assert_close([values], [native.q_net.by_head(stored, np.random.default_rng(0))], "acting")


@pytest.mark.parametrize("seed", range(24))
def test_mlps_agree_with_torch(seed):
    rng = np.random.default_rng(seed)
    box, actions = spaces.Box(-2, 2, (pick(rng, SIZES),)), spaces.Discrete(pick(rng, [2, 5, 16, 18]), start=seed % 3)
    mixed = spaces.Dict(a=spaces.MultiDiscrete([2, 5]), b=box, c=spaces.Discrete(4), d=spaces.MultiBinary(3))
    space = [box, spaces.Discrete(pick(rng, SIZES) + 1), mixed, spaces.Box(-9, 9, (3, 5), np.int16)][seed % 4]
    wrap = pick(rng, [gym.Wrapper, Masked])
    assert_twins_agree(*twins(lambda: wrap(NoiseEnv(space, actions)), random_options(rng)))


@pytest.mark.parametrize("seed", range(8))
def test_scales_grids_and_the_losses_for_logged_data_agree_with_torch(seed):
    rng = np.random.default_rng(seed)
    grid, far = spaces.Box(0, 255, (3, 4, 4), np.uint8), spaces.Box(900, 1000, (3,))
    space = [far, spaces.Dict(a=spaces.Discrete(4), b=far, c=grid), grid, spaces.Box(-1, 1, (2, 3), np.int8)][seed % 4]
    options = random_options(rng) | {"autoscale": True, "cell_codes": True, "conservative": 0.5 * (seed % 3)}
    options["torso"] = {"kind": "mlp", "layers": [pick(rng, SIZES[2:]), 20], "norm": ["layer", "none"][seed % 2]}
    options["replay_buffer_kwargs"] = {"assume_legal": True}  # the demonstrations have no masks
    models = twins(lambda: [Masked, gym.Wrapper][seed // 4](NoiseEnv(space)), options | {"imitation": 0.7})
    assert_twins_agree(*(map(show, models) if seed % 2 else models))


@pytest.mark.parametrize("seed", range(8))
def test_munchausen_agrees_with_torch(seed):
    rng = np.random.default_rng(seed)
    settings = {"tau": pick(rng, [1e-3, 0.03, 1.0]), "alpha": pick(rng, [0.5, 0.9]), "clip": [-1.0, -0.02][seed // 4]}
    options = random_options(rng) | {"munchausen": settings, "double": bool(seed % 2), "autoscale": seed == 5}
    if seed % 4 == 2:
        models = twins(lambda: SpritesEnv((4, 40, 40), spaces.Discrete(4), 0.02), options | {"torso": "compact"})
    else:
        models = twins(lambda: [Masked, gym.Wrapper][seed % 3 == 0](NoiseEnv(action_space=spaces.Discrete(5))), options)
    assert_twins_agree(*models)


@pytest.mark.parametrize("seed", range(20))
def test_conv_nets_agree_with_torch(seed):
    rng = np.random.default_rng(seed)
    options = random_options(rng) | {"batch_size": pick(rng, [1, 2, 7, 17]), "center_frames": pick(rng, [False, True])}
    options["downscale"] = factor = pick(rng, [1, 2])
    shape = (pick(rng, [1, 3, 4]), *(factor * rng.integers(36, 44, size=2)).tolist())
    convs = [[pick(rng, SIZES[1:-2]), int(rng.integers(1, 5)), int(rng.integers(1, 4))] for _ in range(1 + seed % 3)]
    options["torso"] = ["nature", "compact", {"kind": "nature", "convs": convs}, {"kind": "compact", "convs": convs}][
        seed % 4
    ]
    if seed % 10 == 0:
        options |= {"torso": None, "downscale": 1}
        options["policy_kwargs"]["features_extractor_class"] = NatureCNN
    density = [0.001, 0.02, 0.3, 1.0, 0.0][seed % 5]
    assert_twins_agree(*twins(lambda: SpritesEnv(shape, spaces.Discrete(4), density), options))


@pytest.mark.parametrize("seed", range(8))
def test_padding_and_shifts_agree_with_torch(seed):
    rng = np.random.default_rng(seed)
    options = random_options(rng) | {"batch_size": pick(rng, [2, 7]), "downscale": 1 + seed // 6}
    shifts = {"shift": 1 + 2 * (seed % 7), "share": [0.5, 1.0][seed % 2]}
    options |= {"augment": seed % 3 < 2 and shifts, "center_frames": seed % 3 > 0}
    convs = [[pick(rng, SIZES[1:5]), int(rng.integers(1, 7)), int(rng.integers(1, 4))] for _ in range(2)]
    options["torso"] = {"kind": "padded", "features_dim": 20} | ({"convs": convs} if seed else {})
    shape = (pick(rng, [1, 4]), *(2 * rng.integers(14, 18, size=2)).tolist())
    assert_twins_agree(*twins(lambda: SpritesEnv(shape, spaces.Discrete(4), [0.02, 0.5][seed % 2]), options))


def test_a_large_batch_of_images_agrees_with_torch():
    options = {"batch_size": 75, "torso": "compact", "policy_kwargs": {"optimizer_kwargs": {"eps": 1e-3}}}
    assert_twins_agree(*twins(lambda: SpritesEnv((5, 20, 20), spaces.Discrete(4), 0.01), options))


def test_dead_units_agree_with_torch():
    models = twins(NoiseEnv, {"policy_kwargs": {"net_arch": [256, 40], "optimizer_kwargs": {"eps": 1e-3}}})
    for model in models:
        model.q_net.q_net.advantage[2].bias.data[5:30] = -9
        for parameter in model.q_net.parameters():  # as if they had once learnt
            moments = {"exp_avg": th.zeros_like(parameter), "exp_avg_sq": th.ones_like(parameter)}
            model.policy.optimizer.state[parameter] = {"step": th.tensor(0.0), **moments}
        model.learning_rate = 0.3
    assert_twins_agree(*models)


@pytest.mark.parametrize("density", [0.01, 1.0])
def test_dead_channels_agree_with_torch(density):
    torso = {"kind": "nature", "convs": [[20, 4, 2], [35, 3, 2], [33, 2, 1]]}
    options = {"batch_size": 19, "torso": torso, "policy_kwargs": {"optimizer_kwargs": {"eps": 1e-3}}}
    models = twins(lambda: SpritesEnv((4, 30, 30), spaces.Discrete(4), density), options)
    for model in models:
        for conv in model.q_net.features_extractor.convs[::2]:
            conv.bias.data[1::3] = -9
        model.q_net.features_extractor.convs[-2].bias.data[8:20] = -9
    assert_twins_agree(*models)


def test_dead_channels_and_units_decay_and_revive_as_in_torch():
    optimizer = {"optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"eps": 1e-3, "weight_decay": 0.5}}
    options = {"batch_size": 19, "torso": "compact", "policy_kwargs": optimizer}
    models = twins(lambda: SpritesEnv((4, 30, 30), spaces.Discrete(4), 0.02), options)
    for first_dead in (0, 1):
        for model in models:
            for name, parameter in model.q_net.features_extractor.named_parameters():
                if name.endswith("bias"):
                    parameter.data[first_dead::2], parameter.data[1 - first_dead :: 2] = -3, 0.1
        assert_twins_agree(*models)


@pytest.mark.parametrize("seed", range(4))
def test_boards_agree_with_torch(seed):
    rng = np.random.default_rng(seed)
    board = spaces.Box(
        -1, 1, (pick(rng, [1, 3, 6]), *rng.integers(3, 9, size=2).tolist()), [np.float32, np.int8][seed % 2]
    )
    convs = [[pick(rng, SIZES[1:-2]), 3, 1] for _ in range(1 + seed % 3)]
    options = random_options(rng) | {"torso": {"kind": "padded", "convs": convs, "features_dim": 20}}
    models = twins(lambda: Masked(NoiseEnv(board)), options | {"autoscale": seed == 2})
    for model in models if seed == 1 else ():  # the same, with the padding inside the convolutions
        for network in (model.q_net, model.q_net_target):
            layers = network.features_extractor.convs
            for pad, conv in zip(layers[::3], layers[1::3], strict=True):
                pad.padding, conv.padding = (0, 0, 0, 0), (1, 1)
    assert_twins_agree(*models)
    assert models[1].backend_in_use == "native"


def spread(batch, q_values):
    return 0.1 * q_values.var(dim=1)


HEADS_AND_LOSSES = {
    "c51": {"head": {"kind": "c51", "atoms": 19}, "loss": "huber"},
    "qr": {"head": {"kind": "qr", "quantiles": 5}, "loss": "huber", "munchausen": True, "autoscale": True},
    "iqn": {"head": {"kind": "iqn", "cosines": 4}, "loss": "huber"},
    "own head": {"head": TwoHotHead},
    "own losses": {"loss": lambda values, targets: (values - targets) ** 4, "extra_loss": spread},
    "noisy": {"noisy": True},
    "ensemble": {"ensemble": 3},
}


@pytest.mark.parametrize("dueling", [False, True])
@pytest.mark.parametrize("torso", ["mlp", "nature", "compact"])
@pytest.mark.parametrize("name", HEADS_AND_LOSSES)
def test_any_head_or_loss_agrees_with_torch(name, torso, dueling):
    rng = np.random.default_rng([list(HEADS_AND_LOSSES).index(name), len(torso), dueling])
    options = random_options(rng) | {"dueling": dueling, "batch_size": pick(rng, [2, 7, 17])} | HEADS_AND_LOSSES[name]
    if torso == "mlp":
        options["torso"] = {"kind": "mlp", "layers": [pick(rng, SIZES[2:])]}
        models = twins(lambda: Masked(NoiseEnv(action_space=spaces.Discrete(5))), options)
    else:
        options |= {"torso": {"kind": torso, "convs": [[5, 4, 3], [17, 3, 2]]}, "augment": dueling}
        models = twins(lambda: SpritesEnv((4, 24, 24), spaces.Discrete(4), 0.02), options)
    assert_twins_agree(*models)


@pytest.mark.parametrize("seed", range(48))
def test_heads_noise_ensembles_and_memory_agree_with_torch_in_any_combination(seed):
    rng = np.random.default_rng(seed)
    heads = [
        {"kind": "scalar"},
        {"kind": "c51", "atoms": pick(rng, SIZES[1:])} | pick(rng, [{}, {"v_min": -1, "v_max": 0.5}]),
        {"kind": "qr", "quantiles": pick(rng, SIZES)},
        {"kind": "iqn", **{name: pick(rng, SIZES[:6]) for name in ("quantiles", "acting_quantiles", "cosines")}},
    ]
    memory = {"size": pick(rng, SIZES), "length": pick(rng, [1, 3, 8]), "burn_in": pick(rng, [0, 2, 9])}
    is_shared = pick(rng, [False, True])
    options = random_options(rng) | {"head": heads[seed % 4], "loss": "huber", "batch_size": pick(rng, SIZES[1:6])}
    options |= [{}, {"ensemble": {"heads": pick(rng, [2, 5]), "shared": is_shared}}, {"recurrent": memory}][seed % 3]
    if not is_shared:
        options["policy_kwargs"]["net_arch"] += [pick(rng, SIZES), pick(rng, SIZES)]
    else:
        options["noisy"] = pick(rng, [False, True])
    options |= pick(rng, [{}, {"munchausen": True}, {"conservative": 0.5}, {"autoscale": True}, {"extra_loss": spread}])
    if seed % 5 == 0:
        options |= {"torso": {"kind": "nature", "convs": [[5, 4, 3], [17, 3, 2]]}, "augment": seed % 2 == 0}
        models = twins(lambda: SpritesEnv((4, 24, 24), spaces.Discrete(4), 0.02), options)
    else:
        space = pick(rng, [spaces.Box(-2, 2, (pick(rng, SIZES),)), spaces.Dict(a=spaces.Discrete(3), b=VECTOR)])
        wrap = pick(rng, [gym.Wrapper, Masked])
        models = twins(lambda: wrap(NoiseEnv(space, spaces.Discrete(3 + 7 * (seed % 3)))), options)
    assert_twins_agree(*models)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"double": False},
        {"extra_loss": spread},
        {"head": "c51", "noisy": True, "recurrent": {"size": 8, "length": 2, "burn_in": 2}},
    ],
    ids=["fused", "a network each", "general", "stated"],
)
@pytest.mark.parametrize("space", ["vector", "image"])
def test_results_do_not_depend_on_the_number_of_threads(space, options, monkeypatch):
    monkeypatch.setattr(team, "_WORTH_A_THREAD", 0)
    results = []
    for threads in (1, 2, 5):
        th.set_num_threads(threads)
        env = SpritesEnv((4, 40, 40), spaces.Discrete(3), 0.02) if space == "image" else NoiseEnv()
        model = small_model(env.observation_space, env=env, backend="native", **WIDE, **options)
        results.append(weights(model.learn(60)))
    assert th.equal(results[0], results[1]) and th.equal(results[0], results[2])


def test_products_in_the_blocks_of_avx_512_agree_with_torch(monkeypatch):
    monkeypatch.setattr(products, "BLOCK_LANES", 32)
    multiply, rng = numba.njit(products.multiply.py_func), np.random.default_rng(0)
    for rows, terms, width, adds in [(1, 0, 16, False), (7, 3, 48, True), (12, 170, 80, False), (5, 81, 64, True)]:
        y, x, matrix = (th.randn(shape) for shape in [(rows, width), (rows, terms), (terms, width)])
        wanted, i, j = x @ matrix + adds * y, rng.permutation(rows).astype(np.int32), np.arange(terms, dtype=np.int32)
        flat_y, flat_x, flat_matrix = (each.view(-1).numpy() for each in (y, x, matrix))
        multiply(flat_y, i * width, flat_x, i * terms, j, flat_matrix, j * width, width, adds)
        assert th.allclose(y, wanted, atol=1e-4)


@pytest.mark.parametrize("width", [8, 16], ids=["avx2", "avx512"])
def test_dot_products_agree_with_torch(width, monkeypatch):
    monkeypatch.setattr(dots, "_WIDTH", width)
    add_dots = numba.njit(lambda y, x, weights, bits: dots.add_dots(y, x, weights, bits))
    for rows, outputs, bits in [(1, 1, 0b111), (2, 3, 0b101), (3, 4, 0b110), (3, 2, 0)]:
        y, x, weights = th.randn(rows, 4), th.randn(rows, 48), th.randn(outputs, 48)
        wanted, counted = y.clone(), (bits >> th.arange(48) // 16) & 1
        wanted[:, :outputs] += (x * counted) @ weights.T
        add_dots(*((each.view(-1).numpy(), 0, each.shape[1], len(each)) for each in (y, x, weights)), bits)
        assert th.allclose(y, wanted, atol=1e-4)


def test_an_error_on_a_helping_thread_reaches_the_caller():
    def kernel(member):
        if member[1] == 1:
            raise IndexError("in the helper")
        while member[0][0, records.DONE] == 0:
            time.sleep(0.001)

    th.set_num_threads(2)
    with pytest.raises(IndexError, match="in the helper"):
        team.run(kernel, 10**9)


def test_no_helper_waits_on_for_a_caller_that_ctrl_c_kept_from_its_tasks():
    seen, has_begun = [], threading.Event()

    def kernel(member):
        if member[1] == 0:
            has_begun.wait(30)  # a helper that has not begun is called off
            raise KeyboardInterrupt
        has_begun.set()
        for _ in range(5000):
            if member[0][0, records.DONE]:
                return seen.append("the end")
            time.sleep(0.001)

    th.set_num_threads(2)
    with pytest.raises(KeyboardInterrupt):
        team.run(kernel, 10**9)
    assert seen == ["the end"]


def test_the_caller_works_alone_once_the_pool_has_closed(monkeypatch):
    with ThreadPoolExecutor() as pool:
        monkeypatch.setattr(team, "_pool", lambda _: pool)
    th.set_num_threads(2)
    ranks = []
    team.run(lambda member: ranks.append(member[1]), 10**9)
    assert ranks == [0]


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_shrinking_gives_torchs_pixels(factor):
    model = small_model(spaces.Box(0, 255, (2, 72, 84), np.uint8), torso="compact", downscale=factor)
    images = np.random.default_rng(factor).integers(256, size=(5, 2, 72, 84), dtype=np.uint8)
    expected = model.q_net.inputs.pixels(th.from_numpy(images)).flatten(1)
    assert np.array_equal(RowMaker(model.q_net.inputs)(images), expected)


def test_the_background_is_what_most_images_show():
    images = np.repeat(np.uint8([[1, 7], [2, 7], [2, 7], [3, 7], [2, 9]]), 32, axis=1)
    assert find_background(images).tolist() == [2] * 32 + [7] * 32
