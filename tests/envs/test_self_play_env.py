import warnings

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from pettingzoo.utils.conversions import parallel_to_aec

from sb3_ndqn import NDQN
from sb3_ndqn.envs import BothSeatsEnv, SelfPlayEnv
from tests.games import Game, Nim, Scripted, TugOfWar


def classic(name, api="aec"):
    return pettingzoo.make(api, f"classic/{name}")


def first_legal(observation, mask):
    return mask.argmax()


def play(env, steps, seed=0):
    """At random. Returns what the steps gave, as text."""
    rng, seen = np.random.default_rng(seed), []
    observation, info = env.reset(seed=seed)
    for _ in range(steps):
        mask = observation.get("action_mask") if isinstance(observation, dict) else info.get("action_mask")
        observation, *rest, info = env.step(rng.choice(3 if mask is None else np.flatnonzero(mask)))
        seen.append(repr((observation, rest, info)))
        if "outcome" in info:
            observation, info = env.reset()
    return seen


@pytest.mark.parametrize(
    ("seat", "first", "steps"),
    [
        ("a", 0, [(1, 1), (4, 2 + 4 + 8), (5, 16)]),
        (1, 2, [(3, -1 - 1 + 3), (5, 5 - 7)]),  # what it got before its first move comes with that
    ],
)
def test_a_step_pays_all_since_the_last_whoever_moves_twice(seat, first, steps):
    env = SelfPlayEnv(Scripted(("a", 1, -1), ("a", 2, -1), ("b", 4, 3), ("b", 8, 5), ("a", 16, -7)), seat=seat)
    assert env.reset(seed=0)[0] == [first]
    results = [env.step(0) for _ in steps]
    env.reset()  # which must not change the observations that were handed out
    assert [(observation[0], reward) for observation, reward, *_ in results] == steps
    assert [result[2:4] for result in results] == [(False, False)] * (len(steps) - 1) + [(True, False)]
    assert results[-1][-1] == ({"seat": 0, "outcome": 1} if seat == "a" else {"seat": 1, "outcome": -1})


def test_a_game_that_ends_before_the_learner_moves_still_counts():
    env = SelfPlayEnv(game := Scripted(("a", 1, -1)), seat="b")
    env.reset(seed=0)
    assert env.step(0)[1:] == (-1, True, False, {"seat": 1, "outcome": -1})
    assert [player for player, _ in game.played] == ["a"]


def test_the_learner_plays_on_when_the_opponent_is_out():
    class Dropout(Scripted):
        def step(self, action):
            if self.terminations[self.agent_selection]:
                return self._was_dead_step(action)
            super().step(action) if len(self.agents) == 2 else self.terminations.update(a=True)
            if self.count == 1 and len(self.agents) == 2:
                self.terminations["b"], self.agent_selection = True, "a"
                self._deads_step_first()

    env = SelfPlayEnv(game := Dropout(("a", 1, 2), ("a", 0, 0)), seat="a")
    env.reset(seed=0)
    assert (env.step(0)[1:3], game.agents) == ((1, False), ["a"])
    assert env.step(0)[1:] == (0, True, False, {"seat": 0, "outcome": -1})


@pytest.mark.parametrize("masks", ["observation", "infos"])
def test_a_truncated_game_ends_on_the_games_own_blank_mask(masks):
    env = SelfPlayEnv(Nim(masks, limit=1), seat=0)
    env.reset(seed=0)
    observation, _, terminated, truncated, info = env.step(0)
    assert (terminated, truncated, info["outcome"]) == (False, True, 0)
    assert not (observation["action_mask"] if masks == "observation" else info["final_action_mask"]).any()


@pytest.mark.parametrize("masks", ["observation", "infos", None])
def test_a_seed_repeats_the_games_and_they_cover_both_seats(masks):
    first, again, other = (play(SelfPlayEnv(Nim(masks)), 40, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert all(f"'seat': {seat}" in "".join(first) for seat in (0, 1))
    assert hasattr(SelfPlayEnv(Nim(masks)), "action_masks") == (masks == "infos")


def test_it_is_a_gymnasium_env():
    check_env(SelfPlayEnv(Nim(None), show_seat=True), skip_render_check=True)


def test_a_function_plays_the_other_seat_from_its_own_side():
    seen = []

    def opponent(observation, mask):
        seen.append(observation["observation"].reshape(9, 2).T.tolist())
        return first_legal(observation, mask)

    env = SelfPlayEnv(classic("tictactoe-v3"), opponent, seat="player_2")
    env.reset(seed=0)
    assert [env.step(cell)[1] for cell in (8, 7)] == [0, -1]  # it took 0, 1 and 2
    assert seen[1] == [[1] + [0] * 8, [0] * 8 + [1]]


def test_a_model_as_opponent_gets_its_masks_and_carries_its_state_through_a_game():
    calls = []

    class Counting:
        def predict(self, observation, state, episode_start, deterministic, action_masks=None):
            calls.append((state, bool(episode_start[0]), action_masks.tolist()))
            return np.array(0), (state or 0) + 1

    env = SelfPlayEnv(Nim("infos"), Counting(), seat=1)
    env.reset(seed=0), env.step(0), env.reset()
    assert calls == [(None, True, [True] * 3), (1, False, [True] * 3), (None, True, [True] * 3)]


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 3]), spaces.Tuple(map(spaces.Discrete, (2, 3)))])
def test_joint_actions_reach_the_game_in_its_own_form(space):
    game = Scripted(("a", 0, 0), ("b", 0, 0), ("a", 0, 0))
    game.actions = space
    for opponent in (None, lambda *_: [1, 2]):
        env = SelfPlayEnv(game, opponent, seat=1)
        env.reset(seed=0), env.step(np.array([0, 1]))
    assert len(game.played) == 6 and all(game.actions.contains(np.array(action)) for _, action in game.played)


@pytest.mark.parametrize("action", [0, 9, 1.5, "1", None])
def test_an_opponents_illegal_move_is_named(action):
    env = SelfPlayEnv(classic("tictactoe-v3"), lambda *_: action, seat=0)
    env.reset(seed=0)
    with pytest.raises(ValueError, match=r"The opponent chose"):
        env.step(0)


def test_a_game_that_hides_the_seat_gets_a_warning_and_its_fix_shows_it():
    with pytest.warns(UserWarning, match="show_seat=True") as caught:
        play(SelfPlayEnv(TugOfWar()), 300)
    assert len(caught) == 1
    seen = []
    env = SelfPlayEnv(TugOfWar(), lambda observation, _: seen.append(observation) or 1, "b", show_seat=True)
    assert (env.reset(seed=0)[0], seen) == ({"observation": 0, "seat": 1}, [{"observation": 0, "seat": 0}])


def test_a_game_whose_seats_are_alike_gets_no_warning():
    with warnings.catch_warnings(action="error"):
        play(SelfPlayEnv(Nim()), 300)


@pytest.mark.parametrize("name", ["tictactoe-v3", "connect_four-v3"])
def test_pettingzoos_board_games_are_saved_in_mid_game(name):
    env, other = (SelfPlayEnv(classic(name), first_legal, seat=1) for _ in range(2))
    env.reset(seed=0), env.step(5), other.reset(seed=0)
    other.load_state_dict(env.state_dict())
    assert repr(other.step(6)) == repr(env.step(6))


def with_spaces(**methods):
    game = Game()
    vars(game).update(methods)
    return game


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: classic("rps-v2", "parallel"), "parallel API.*in place of parallel_env"),
        (lambda: classic("rps-v2"), "move at once.*RLlib"),
        (lambda: parallel_to_aec(classic("rps-v2", "parallel")), "move at once.*RLlib"),
        (lambda: Game("a"), "has 1. Write it as a Gymnasium env"),
        (lambda: Game("abc"), "has 3 players.*RLlib"),
        (lambda: with_spaces(actions=spaces.Box(0, 1)), "continuous. Make them Discrete"),
        (
            lambda: with_spaces(action_space=lambda player: spaces.Discrete(ord(player))),
            "action spaces differ.*pad_seats",
        ),
        (
            lambda: with_spaces(observation_space=lambda player: spaces.Discrete(ord(player))),
            "observation spaces differ.*pad_seats",
        ),
    ],
)
def test_any_other_env_is_told_what_to_use(make, advice):
    takes_teams = "parallel API" in advice
    for take in (SelfPlayEnv, BothSeatsEnv if takes_teams else lambda game: NDQN("auto", game)):
        with pytest.raises(ValueError, match=advice):
            take(make())


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: NDQN("auto", Nim()), r"chance in it.*sb3_ndqn.envs.SelfPlayEnv\(game\)"),
        (lambda: SelfPlayEnv(Nim), "an instance of PettingZoo's AECEnv"),
        (lambda: SelfPlayEnv(Nim(), seat=2), r"one of \['a', 'b', 0, 1\]"),
        (lambda: SelfPlayEnv(Nim(), lambda observation: 0), "a function of two arguments"),
        (lambda: SelfPlayEnv(Nim(), "minimax"), 'a model, "random", or a function'),
        (lambda: SelfPlayEnv(Scripted(*[("a", 0, 0)] * 10_001), seat=1).reset(), "10,000 times in a row"),
    ],
)
def test_a_mistake_is_named(mistake, advice):
    with pytest.raises(ValueError, match=advice):
        mistake()
