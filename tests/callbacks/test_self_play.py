import warnings

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import SelfPlay, SnapshotCallback
from sb3_ndqn.callbacks.self_play import _envs_to_serve
from sb3_ndqn.callbacks.self_play_pool import FrozenPlayer, current_weights, most_crowded
from sb3_ndqn.envs import SelfPlayEnv
from sb3_ndqn.native import network
from tests.games import Nim, SavedNim, Scripted
from tests.helpers import small_model, weights

TINY = {"policy_kwargs": {"net_arch": [8]}, "learning_rate": 0.05}


def model_on(env, **options):
    return small_model(env.observation_space, env=env, **TINY | options)


def tables(count=2, kind=Nim, masks="observation"):
    return DummyVecEnv([lambda: SelfPlayEnv(kind(masks))] * count)


class StopAt(BaseCallback):
    def __init__(self, step):
        super().__init__()
        self.stop = lambda: self.num_timesteps >= step  # not plain data, so no snapshot keeps it

    def _on_step(self):
        return not self.stop()


@pytest.mark.parametrize("masks", ["observation", "infos", None])
def test_a_seed_repeats_a_run_on_several_envs_and_every_move_is_legal(masks):
    first, again, other = (model_on(tables(masks=masks), seed=seed).learn(48, SelfPlay(16)) for seed in (1, 1, 2))
    assert th.equal(weights(first), weights(again)) and not th.equal(weights(first), weights(other))


def test_the_pool_is_bounded_and_logged_and_leaves_the_env_when_learn_ends():
    model, callback = model_on(env := SelfPlayEnv(Nim())), SelfPlay(steps=8, pool_size=3)
    with warnings.catch_warnings(action="error"):
        model.learn(64, callback, log_interval=None)
    logged = model.logger.name_to_value
    assert (min(callback._pool), max(callback._pool), logged["self_play/pool_size"]) == (0, 56, 3)
    assert logged["self_play/rating"] == callback.rating != 0
    assert logged["self_play/win_rate"] + logged["self_play/loss_rate"] == pytest.approx(1)
    assert env.league is None and env.opponent_changes


def test_the_pool_keeps_both_recent_and_old_copies():
    times = []
    for time in range(1000):
        times.append(time)
        if len(times) > 20:
            times.remove(most_crowded(times))
    ages = 999 - np.array(times)
    assert all(((low <= ages) & (ages < high)).sum() >= 3 for low, high in ((0, 10), (10, 100), (100, 1000)))
    assert (times[0], times[-1], most_crowded([3, 7])) == (0, 999, 3)


@pytest.mark.parametrize("options", [{}, {"backend": "torch"}, {"ensemble": 3}])
def test_a_copy_plays_as_the_model_did_however_that_changes(options):
    model = model_on(SelfPlayEnv(Nim("infos")), **options).learn(24, SelfPlay())
    heaps, mask = np.linspace(-20, 20, 21, dtype=np.float32)[:, None], np.array([True, True, False])
    before, kept = [model.predict(heap, None, None, True, mask)[0] for heap in heaps], current_weights(model)
    for parameter in model.q_net.q_net.parameters():
        parameter.data.neg_()
    player = FrozenPlayer(model, kept)
    assert [player.move(heap, mask, None)[0] for heap in heaps] == before
    assert [model.predict(heap, None, None, True, mask)[0] for heap in heaps] != before


def test_the_copies_of_a_recurrent_model_carry_their_state_through_a_game(monkeypatch):
    memories, move = [], FrozenPlayer.move
    monkeypatch.setattr(FrozenPlayer, "move", lambda *args: memories.append(args[-1]) or move(*args))
    env = SelfPlayEnv(Scripted(*[("a", 0, 0), ("b", 0, 0)] * 3), seat="a")
    model_on(env, recurrent={"size": 4}, learning_starts=100).learn(8, SelfPlay())
    assert [memory is None for memory in memories] == [True, False, False, True, False, False, True, False]
    assert not np.array_equal(memories[1], memories[2])


@pytest.mark.parametrize(
    ("space", "show_seat"),
    [
        (spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]), False),
        (spaces.Discrete(4, start=1), False),
        (spaces.Box(0, 255, (5, 4, 2), np.uint8), False),
        (spaces.Box(-1, 1, (3, 3), np.int8), True),
    ],
)
def test_the_copies_take_observations_as_the_model_does(space, show_seat):
    game = Scripted(("a", 0, 0), ("b", 0, 0))
    space.seed(0)
    game.observations, game.observe = space, lambda _, fixed=space.sample(): fixed  # noqa: B008
    env = SelfPlayEnv(game, seat="b", show_seat=show_seat)
    model = NDQN("auto", env, seed=0, learning_starts=100).learn(4, SelfPlay(random_moves=0, random_openings=0))
    seen = {"observation": game.observe("a"), "seat": 0} if show_seat else game.observe("a")
    assert game.played[-1] == ("a", model.predict(seen, deterministic=True)[0])


def test_each_copy_is_compiled_once(monkeypatch):
    model, built = model_on(SelfPlayEnv(Nim())).learn(16, callback := SelfPlay(steps=16)), []
    original = network.require_stock
    monkeypatch.setattr(network, "require_stock", lambda module: built.append(module) or original(module))
    model.learn(48, callback, reset_num_timesteps=False)
    assert 2 <= len([module for module in built if module is not model.q_net]) <= len(callback._pool) == 4


@pytest.mark.parametrize(("chance", "kinds"), [(0, 1), (1, 3)])
def test_opponents_move_at_random_as_often_as_asked(chance, kinds):
    game = Scripted(("a", 0, 0), ("b", 0, 0))
    model = model_on(SelfPlayEnv(game, seat="a"), learning_starts=100)
    model.learn(24, SelfPlay(random_moves=chance, random_openings=0))
    assert len({action for player, action in game.played if player == "b"}) == kinds


def test_random_openings_move_for_both_players_and_pay_nothing():
    env = SelfPlayEnv(Scripted(*[("a", 1, 0), ("b", 1, 0)] * 4), seat="a")
    model = model_on(env, learning_starts=100).learn(60, SelfPlay(random_openings=1))
    _, *games = model.ep_info_buffer  # the first began before the callback did
    assert {(game["l"], game["r"]) for game in games} == {(3, 7), (3, 6), (2, 5), (2, 4)}


def test_the_rating_follows_elo_against_older_copies():
    callback = SelfPlay()
    callback._pool = {0: {"rating": -400}, 5: {"rating": 0}}
    callback._record(0, -1)  # it was expected to score 10 in 11
    assert callback.rating == pytest.approx(-8 * 10 / 11)


def test_exploring_does_not_drag_down_the_rating_of_weights_that_stay_the_same():
    callback, rng = SelfPlay(), np.random.default_rng(0)
    for time in range(50):
        callback._pool = dict([*callback._pool.items(), (time, {"rating": callback.rating})][-5:])
        for _ in range(100):
            callback._record(rng.choice(list(callback._pool)), 1 if rng.random() < 0.25 else -1)
    # A score of 1 in 4 is 191 points, which each copy would pass on to the next.
    assert abs(callback.rating) < 400 and callback._handicap == pytest.approx(191, abs=80)


def resumable_run(folder, kind, stop=None, order=1):
    model, callback = model_on(tables(kind=kind)), SelfPlay(steps=16, pool_size=3)
    callbacks = [SnapshotCallback(folder, steps=48, resume=True, verbose=0), callback][::order]
    return model.learn(96, [*callbacks, StopAt(stop or 1000)]), callback


@pytest.mark.parametrize("order", [1, -1])
def test_a_run_resumes_exactly(tmp_path, order):
    whole, whole_pool = resumable_run(tmp_path / "whole", SavedNim, order=order)
    resumable_run(tmp_path / "cut", SavedNim, stop=60, order=order)
    with warnings.catch_warnings(action="error"):
        resumed, pool = resumable_run(tmp_path / "cut", SavedNim, order=order)
    assert th.equal(weights(resumed), weights(whole)) and pool.rating == whole_pool.rating != 0


def test_a_game_that_cannot_be_saved_restarts_with_the_pool_and_the_rating(tmp_path):
    _, before = resumable_run(tmp_path, Nim, stop=50)
    with pytest.warns(UserWarning, match="Nim, has no state_dict"):
        _, after = resumable_run(tmp_path, Nim, stop=50)
    np.testing.assert_equal(after._pool, before._pool)
    assert len(after._pool) == 3 and after._pool[24]["rating"] != 0


def test_a_loaded_model_plays_both_seats_on_pettingzoos_own_observations(tmp_path):
    game = pettingzoo.make("aec", "classic/tictactoe-v3")
    model = NDQN("auto", SelfPlayEnv(game), seed=0, learning_starts=8, batch_size=8).learn(32, SelfPlay())
    model.save(tmp_path / "model")
    loaded = NDQN.load(tmp_path / "model")
    game.reset()
    while not game.terminations["player_1"]:
        observation = game.last()[0]
        action, _ = loaded.predict(observation, deterministic=True)
        assert observation["action_mask"][action] and action == model.predict(observation, deterministic=True)[0]
        game.step(action)
    env = SelfPlayEnv(game, loaded, seat=1)
    assert env.reset(seed=0)[0]["action_mask"].sum() == 8


def test_learning_without_the_callback_is_refused_unless_an_opponent_is_named():
    for env in (SelfPlayEnv(Nim()), gym.vector.SyncVectorEnv([lambda: SelfPlayEnv(Nim())])):
        with pytest.raises(ValueError, match="has no opponent"):
            model_on(env).learn(4)
    with warnings.catch_warnings(action="error"):
        model_on(SelfPlayEnv(Nim(), "random")).learn(4)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: gym.make("CartPole-v1"), "needs the model's env to be a SelfPlayEnv"),
        (lambda: SelfPlayEnv(Nim(), "random"), "no opponent of its own"),
        (lambda: VecNormalize(tables(masks=None)), "VecNormalize changes"),
        (lambda: VecFrameStack(tables(masks=None), 2), "VecFrameStack changes"),
        (lambda: gym.wrappers.FlattenObservation(SelfPlayEnv(Nim())), "FlattenObservation changes"),
    ],
)
def test_an_env_whose_other_seat_the_copies_cannot_play_is_refused(make, advice):
    with pytest.raises(ValueError, match=advice):
        model_on(make()).learn(4, SelfPlay())


def test_envs_in_other_processes_are_refused():
    with pytest.raises(ValueError, match=r"SubprocVecEnv.*Put the SelfPlayEnvs in a DummyVecEnv"):
        _envs_to_serve(SubprocVecEnv.__new__(SubprocVecEnv))  # which starts none


@pytest.mark.parametrize("name", ["steps", "pool_size", "newest", "random_moves", "random_openings"])
def test_a_setting_out_of_range_is_named(name):
    with pytest.raises(ValueError, match=f"{name} must be"):
        SelfPlay(**{name: -1})


@pytest.mark.parametrize(("given", "expected"), [({}, (0.5, 1)), ({"epsilon": 0.25, "n_steps": 3}, (0.25, 3))])
def test_a_named_policy_keeps_exploring_and_takes_single_steps_unless_told_otherwise(given, expected):
    model = model_on(SelfPlayEnv(Nim()), **given).learn(16, SelfPlay())
    assert (model.exploration_rate, model.replay_buffer.n_steps) == expected
