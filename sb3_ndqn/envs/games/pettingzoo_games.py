"""Which of PettingZoo's envs NDQN can play, and saving one in mid-game. PettingZoo is optional, and never imported."""

from typing import Any

import cloudpickle
from gymnasium import spaces

from sb3_ndqn.encoding.references import unpickle
from sb3_ndqn.envs.state.attributes import dump_attributes, load_attributes, saves_itself
from sb3_ndqn.envs.vec_envs import layers_of
from sb3_ndqn.spaces.fitting import UnsupportedEnvError

Game = Any  # an AECEnv
MAX_AGENTS = 4096
_MULTI_AGENT = "a multi-agent library such as RLlib, TorchRL or AgileRL"
# These keep their whole state in attributes, which pickling the game itself may drop.
_PLAIN_GAMES = ("pettingzoo.classic.tictactoe.", "pettingzoo.classic.connect_four.")


def is_game(env: object) -> bool:
    return _is_a(env, "AECEnv", "ParallelEnv")


def moves_at_once(game: Game) -> bool:
    return _is_a(game, "ParallelEnv")


def require_like_agents(game: Game) -> None:
    """Refuse what is not a ParallelEnv whose agents one network can play."""
    if not moves_at_once(game):
        raise UnsupportedEnvError(
            f"TeamVecEnv takes an instance of PettingZoo's ParallelEnv, as from parallel_env(), and got {game!r}."
        )
    agents = list(getattr(game, "possible_agents", []))
    if not 0 < len(agents) <= MAX_AGENTS:
        raise UnsupportedEnvError(f"NDQN plays 1 to {MAX_AGENTS:,} agents, and possible_agents lists {len(agents):,}.")
    for kind in ("observation", "action"):
        space_of = getattr(game, f"{kind}_space")
        for other in (agent for agent in agents if space_of(agent) != space_of(agents[0])):
            raise UnsupportedEnvError(
                f"One network plays all agents, and the {kind} spaces of {agents[0]!r} and {other!r} differ: "
                f"{space_of(agents[0])} and {space_of(other)}. Pad them to one space, or use {_MULTI_AGENT}."
            )


def require_two_in_turns(game: Game) -> None:
    if not is_game(game):
        raise UnsupportedEnvError(
            f"Self-play takes an instance of PettingZoo's AECEnv, such as tictactoe_v3.env(), and got {game!r}. "
            "A Gymnasium env goes to NDQN as it is. To get PettingZoo: pip install pettingzoo"
        )
    if (problem := _problem(game)) is not None:
        raise UnsupportedEnvError(f"NDQN's self-play is for games of two players in turns, but {problem}.")


def _problem(game: Game) -> str | None:
    if _is_a(game, "ParallelEnv"):
        return (
            "this env has PettingZoo's parallel API. If its players do take turns, pass its AEC form, as from env() "
            "in place of parallel_env(). If they move at once, give it to NDQN as it is"
        )
    if (players := getattr(game, "possible_agents", None)) is None:
        return "this env does not name its players. Set its possible_agents"
    if len(players) < 2:
        return f"this env has {len(players)}. Write it as a Gymnasium env, and pass that to NDQN"
    if len(players) > 2:
        return (
            f"this env has {len(players)} players. If they are alike and move at once, pass its parallel_env(). "
            f"Otherwise use {_MULTI_AGENT}, or make the others part of a Gymnasium env"
        )
    if _is_a(game.unwrapped, "ParallelEnv") or getattr(game, "metadata", {}).get("is_parallelizable"):
        return (
            "this env's players move at once. For a team, pass its parallel_env(). Against each other, best play is "
            f"often random, so use {_MULTI_AGENT}. "
            "If they do take turns, write it as an AECEnv whose metadata has is_parallelizable False"
        )
    if any(isinstance(game.action_space(player), spaces.Box) for player in players):
        return f"this env's actions are continuous. Make them Discrete, or use {_MULTI_AGENT}"
    for kind in ("observation", "action"):
        first, second = map(getattr(game, f"{kind}_space"), players)
        if first != second:
            return (
                f"one network plays both, and their {kind} spaces differ: {first} and {second}. "
                f"Give them one space, as sb3_ndqn.envs.pad_seats(env) does, or use {_MULTI_AGENT}"
            )
    return None


def _is_a(env: object, *names: str) -> bool:
    return any(base.__name__ in names and base.__module__.startswith("pettingzoo.") for base in type(env).__mro__)


def dump_game(game: Game) -> dict[str, bytes]:
    """Return the state of a game and its wrappers, or raise a TypeError."""
    *wrappers, base = layers = layers_of(game)
    if not saves_itself(base) and not type(base).__module__.startswith(_PLAIN_GAMES):
        raise TypeError(f"its game, {type(base).__name__}, has no state_dict and load_state_dict methods")
    attributes, obstacle = dump_attributes(wrappers if saves_itself(base) else layers, layers)
    if obstacle is not None:
        raise TypeError(obstacle)
    return {"attributes": attributes} | ({"own": cloudpickle.dumps(base.state_dict())} if saves_itself(base) else {})


def load_game(game: Game, state: dict[str, bytes]) -> None:
    load_attributes(layers_of(game), state["attributes"])
    if "own" in state:
        game.unwrapped.load_state_dict(unpickle(state["own"]))
