"""Pure functions that bring the content of an older file to the newest layout. See docs/formats.md.

Each takes content of any version, and leaves that of the newest as it is. So readers know one layout, and index it
strictly. Version 1 was written by two releases, and the first of them lacks some of its keys.
"""

import io
import pickle
import re
from collections.abc import Callable
from copy import copy
from typing import Any

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.config.yaml_text import parse_yaml
from sb3_ndqn.encoding.pickles import read_pickle
from sb3_ndqn.encoding.references import MovedUnpickler, Reference

VERSION = 2
MODEL_VERSION_KEY = "_ndqn_format"

# Version 1 of a model has its parts' state among its attributes. Here each name has its old key, and its default.
_FLAT_PARTS: dict[str, dict[str, tuple[str, object]]] = {
    "budget": {
        "horizon": ("_exploration_horizon", None),
        "keeps_schedules": ("_keeps_schedules", False),
        "final_step": ("_final_step", 0),
        "own_loop": ("_own_plan", None),
    },
    "pacer": {
        "paused_until": ("_updates_paused_until", 0),
        "rewards_seen": ("_rewards_seen", 0),
        "waited": ("_steps_waited", 0),
    },
    "masks": {"by_state": ("_masks_by_state", None), "width": ("_mask_width", 0)},
    "metrics": {"last": ("_last_metrics", {})},
    "record": {
        "recipe": ("_env_recipe", None),
        "origin": ("_env_origin", None),
        "layout_data": ("_observation_layout", None),
        "normalization": ("_normalization", None),
    },
    "player": {"guides": ("_saved_guides", {})},
    "choices": {"given": ("_given", []), "chosen": ("_chosen", {}), "head_start": ("_head_start", [False, False])},
}
# The counters of a snapshot, with their keys in version 1.
_COUNTERS = {
    "steps": "num_timesteps",
    "vector_steps": "_n_calls",
    "updates": "_n_updates",
    "episodes": "_episode_num",
    "epsilon": "exploration_rate",
    "obs": "_last_obs",
    "raw_obs": "_last_original_obs",
    "first": "_num_timesteps_at_start",
    "remaining": "_current_progress_remaining",
}


def model(attributes: StateDict) -> StateDict:
    """Migrate the decoded attributes in a model's zip. One of SB3's DQN counts as version 1."""
    if "_parts" in attributes:
        return attributes
    rest = dict(attributes)
    parts = {
        part: {name: rest.pop(key, copy(default)) for name, (key, default) in places.items()}
        for part, places in _FLAT_PARTS.items()
    }
    source = "info" if rest.pop("_has_info_masks", False) else "method"
    parts["masks"]["source"] = source if rest.pop("_has_mask_method", False) else None
    parts["choices"]["is_auto"] = bool(parts["choices"]["chosen"])
    parts["metrics"] |= {"totals": [0.0, 0.0, 0.0], "updates": 0}
    return rest | {"_parts": parts, MODEL_VERSION_KEY: VERSION}


def replay(content: StateDict, assume_legal: bool = False) -> StateDict:
    """Migrate the content of a replay file, which a snapshot holds too.

    With `assume_legal`, steps without action masks count as having masks that are all true. A snapshot needs that to
    resume, as the first release did not see every kind of mask.
    """
    if "masked_rows" in content["state"]:
        return content
    return content | {"state": _replay_state(content["state"], assume_legal)}


def _replay_state(state: StateDict, assume_legal: bool) -> StateDict:
    filled_rows, n_envs = state["table"]["rewards"].shape
    priorities, shown = state.get("priorities"), state.get("demonstrations")
    return state | {
        "written": state.get("written", state["pos"] * n_envs),
        "masked_rows": filled_rows if assume_legal or "illegal" in state["table"] else 0,
        "compressed": [key for key, store in state["stores"].items() if "logs" in store],
        "sampler": state.get("sampler", "PrioritizedSampler" if priorities else "Sampler"),
        "priorities": priorities,
        "demonstrations": None if shown is None else _replay_state(shown, assume_legal),
    }


def pickled_replay(buffer: Reference, state_of_sampler: Callable[[Reference], object]) -> StateDict:
    """Give the state, in version 1, of our buffer as a model's zip of that version holds it: by its attributes."""
    saved, sampler = buffer.content, buffer.content["sampler"].content
    if "_tree" in sampler and "_highest" in sampler:
        weights = sampler["_tree"].content["_levels"][0].ravel()[: sampler["_filled"]]
        priorities: object = {"alpha": sampler["_alpha"], "highest": sampler["_highest"], "weights": weights}
    else:
        priorities = state_of_sampler(saved["sampler"])
    return {key: saved[key] for key in ("pos", "full", "written") if key in saved} | {
        "rows": saved["buffer_size"],
        "rng": saved["rng"].bit_generator.state,
        "table": _pickled_table(saved["_table"]),
        "stores": {key: _pickled_store(store.content) for key, store in saved["_stores"].items()},
        "sampler": re.split("[.:]", saved["sampler"].path)[-1],
        "priorities": priorities,
        "demonstrations": saved.get("demonstrations") and pickled_replay(saved["demonstrations"], state_of_sampler),
    }


def _pickled_store(store: StateDict) -> StateDict:
    if "_table" in store:
        return _pickled_table(store["_table"])
    logs = [{name.lstrip("_"): value for name, value in log.content.items()} for log in store["_logs"]]
    return {"starts": _pickled_table(store["_starts"]), "logs": logs, "newest": store["_newest"]}


def _pickled_table(table: Reference) -> StateDict:
    return {name: column[: table.content["rows"]] for name, column in table.content["_columns"].items()}


def weights(metadata: StateDict) -> StateDict:
    """Migrate the metadata of a weights file. Version 1 does not say whether the model trained with masks."""
    return {"masks": None} | metadata


def launch(content: StateDict) -> StateDict:
    """Migrate the record of how a Zoo run was started."""
    return {"actors": None} | content


def control_change(change: StateDict) -> StateDict:
    """Migrate a line of a control file's history. Version 1 has the file's bytes, each as one character."""
    if "settings" in change:
        return change
    return change | {"settings": parse_yaml(bytes(map(ord, change["content"])), "the control file")}


def snapshot(content: StateDict) -> StateDict:
    """Migrate a snapshot, whose version 1 spreads the state of some parts over several places."""
    if "training" not in content:
        return content
    training = content["training"]
    env = _env_state(training["env"])
    if training.get("had_actors"):
        env = env | {"restart": "the envs of actors are not saved"}
    saved_replay = training["replay"]
    if own_loop := _own_loop_state(env, training["counters"]["_last_obs"]):
        env["stacks"][1] |= {"attributes": None, "own": None}
    return {
        "progress": _progress(training),
        "has_masks": isinstance(saved_replay, dict) and "illegal" in saved_replay["state"]["table"],
        "own_loop": own_loop,
        "settings": {"began_with": {}, "changed": pickle.dumps(content["changed_settings"])},
        "parameters": training["parameters"],
        "replay": replay(saved_replay, assume_legal=True) if isinstance(saved_replay, dict) else saved_replay,
        "env": env,
        "crew": {"env_calls": []},
        "gauge": {"findings": [None, None, None], "next_look": 0},
        "random": {key: state for key, state in training["random"].items() if key not in ("exploration", "updates")},
        **_part_states(training),
        "head_start": None,
        "log": {"folder": None, "first": None, "sizes": {}} | content["log"],
        "callbacks": {name: _callback_state(state) for name, state in content["callbacks"].items()},
        "platform": _platform(content),
    }


def _progress(training: StateDict) -> StateDict:
    return {name: training["counters"][key] for name, key in _COUNTERS.items()} | {
        "games": training["episodes"],
        "elapsed_ns": training["elapsed_ns"],
        "is_offline": False,
        "unfinished_rollout": None,
        "logged_rows": 0,
        "has_learnt_offline": False,
    }


def _own_loop_state(env: StateDict, obs: object) -> StateDict | None:
    """Find an own loop's running episode in the Monitor of the env through which version 1 played such a loop."""
    member = env["stacks"][-1]
    if b"Relay" not in (member["attributes"] or b"") or b"is_in_episode" not in (member["own"] or b""):
        return None
    unpickler: Any = MovedUnpickler(io.BytesIO(member["attributes"]))
    unpickler.persistent_load = int
    rewards = unpickler.load()[1][0]["rewards"]
    is_in_episode = pickle.loads(member["own"])[1]["is_in_episode"]
    return {"obs": obs if is_in_episode else None, "score": sum(rewards), "length": len(rewards)}


def _part_states(training: StateDict) -> StateDict:
    counters, random, parts = training["counters"], training["random"], training.get("parts", {})
    pacer = {"paused_until": counters["_updates_paused_until"], "rewards_seen": 0, "waited": 0}
    runner = {"reports": [], "published": {}} | parts.get("trainer", {}).get("runner", {})
    scores = {"random": [], "random_steps": 0, "warm_up_steps": 0, "recent": [], "games": 0, "is_settled": False}
    return {
        "player": {"explorer": random["exploration"], "guides": training.get("guides", {})} | parts.get("actor", {}),
        "learner": {"rng": random.get("updates", random["exploration"]["rng"]), "runner": runner},
        "pacer": {name: parts.get("pacer", {}).get(name, value) for name, value in pacer.items()},
        "metrics": parts.get("metrics", {"last": {}, "totals": [0.0, 0.0, 0.0], "updates": 0}),
        "masks": parts.get("masks", {"by_state": None}),
        "health": parts.get("health", {"limit": None, "scores": scores}),
    }


def _platform(content: StateDict) -> StateDict:
    training = content["training"]
    device = "cpu" if training["random"]["cuda"] is None else "cuda"
    return content.get("platform", {"the device": device}) | {
        "the backend": training.get("backend", "torch"),
        "the number of torch's threads": str(training["threads"]),
    }


def _callback_state(state: StateDict) -> StateDict:
    envs = {name: _env_state(env) for name, env in state["envs"].items()}
    own = _state_of_our_callback(read_pickle(state["values"]))
    return {"own": own and pickle.dumps(own), "values": state["values"], "as_built": {}, "changed": [], "envs": envs}


def _state_of_our_callback(attributes: Any) -> StateDict | None:
    """Make a `state_dict` of a callback's attributes, which show whether it is one of ours or a subclass of one."""
    match attributes:
        case {"_run_id": run_id, "_seconds": _}:  # ControlFile
            return {"run_id": run_id}
        case {"_counts": counts, "_q_sums": q_sums, "_q_steps": q_steps}:  # EpisodeLog
            running = {attributes.get("_actor", 0): (counts, q_sums, q_steps)}
            return {"tallies": attributes.get("_set_aside", {}) | running}
        case {"_pool": pool, "rating": rating, "_handicap": handicap, "_outcomes": outcomes}:  # SelfPlay
            return {"pool": pool, "rating": rating, "handicap": handicap, "outcomes": list(outcomes)}
        case {"recent": recent, "best_mean": best_mean}:  # StopAtMean
            return {"recent": list(recent), "best_mean": best_mean}
        case {"last_check": _, "solved": _}:  # StopWhenSolved
            return {"evaluations": 0, **attributes}
    return None


def _env_state(state: StateDict) -> StateDict:
    native, members = state.get("native"), state["members"]
    vector = {"attributes": state["wrappers"], "own": None, "emulator": native and _native_atari_state(native)}
    return {
        "restart": state.get("restart"),
        "info_masks": state.get("info_masks"),
        "stacks": [vector, *map(_member_state, members)],
        "as_built": [None] * (1 + len(members)),  # so all attributes are restored, settings too
        "monitors": [_monitor_files(stack["monitors"]) for stack in (state, *members)],
    } | {key: state[key] for key in ("obstacle", "seeds", "statistics")}


def _member_state(member: StateDict) -> StateDict:
    saved = {"attributes": None, "own": None, "emulator": None} | member.get("state", {})
    return saved | {"emulator": saved["emulator"] and _ale_state(saved["emulator"])}


def _native_atari_state(state: StateDict) -> StateDict:
    sizes, rules = state["layout"].split(", Rules")  # "2 x (4, 84, 84), Rules(game='pong', ...)"
    n_envs, shape = sizes.split(" x ")
    settings = {"n_envs": n_envs, "shape": shape, "mode": "None", "difficulty": "None"}
    games = [{"emulator": None, "screens": None} | game for game in state["games"]]
    for game in games:
        game["emulator"] = game["emulator"] and game["emulator"] | {"start": _ale_state(game["emulator"]["start"])}
    return {
        "settings": settings | dict(re.findall(r"(\w+)=([^,)]+)", rules)),
        "games": games,
        "stacks": state["stacks"],
    }


def _ale_state(pickled: bytes) -> StateDict:
    return {"version": "0.12.1", "state": pickled}  # the newest ale-py at the time of both releases


def _monitor_files(files: list[StateDict]) -> list[StateDict]:
    return [{"path": file.get("path"), "content": file["text"].encode(), "seconds": file["seconds"]} for file in files]
