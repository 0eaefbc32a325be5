"""The Optuna search space for `-optimize`."""

from collections.abc import Callable

from optuna import Trial

from sb3_ndqn.config.extensions import is_own_option
from sb3_ndqn.config.options import checked
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.run import auto
from sb3_ndqn.zoo.entry import Entry, idle_decay_settings

_NET_ARCHS = {"small": [64, 64], "medium": [256, 256], "big": [400, 300]}
# The setting that is drawn when an option is on, and its range. Its parameter is named as in "noisy_sigma".
_SWITCHES: dict[str, tuple[str, Callable[[Trial, str], object]]] = {
    "prioritized": ("alpha", lambda trial, name: trial.suggest_float(name, 0.2, 0.8)),
    "noisy": ("sigma", lambda trial, name: trial.suggest_float(name, 0.05, 1.0, log=True)),
    "munchausen": ("tau", lambda trial, name: trial.suggest_float(name, 0.003, 0.3, log=True)),
    "augment": ("shift", lambda trial, name: trial.suggest_int(name, 1, 4)),
}


def sample(trial: Trial, n_actions: int, n_envs: int, additional_args: Entry) -> Entry:
    """Draw settings. `additional_args` may give the "entry", and "pinned": those of its settings to leave alone."""
    entry, pinned = additional_args.get("entry", {}), additional_args.get("pinned", {})
    if trial.number == 0 and entry.get("policy") == auto.NAME:  # its own settings are the ones to beat
        return {}
    pinned = {name: entry[name] for name in ("head", "loss") if is_own_option(entry.get(name))} | pinned
    images = entry.get("policy") == "CnnPolicy"
    # With images an update costs many env steps, so the ranges keep trials within a few times of each other's time.
    draws: dict[str, Callable[[], object]] = {
        "learning_rate": lambda: trial.suggest_float("learning_rate", 5e-5, 2e-3 if images else 5e-3, log=True),
        "gamma": lambda: trial.suggest_float("one_minus_gamma", 0.003 if images else 0.001, 0.03, log=True),
        "batch_size": lambda: trial.suggest_int("batch_size_pow", 5, 7 if images else 8),
        "n_steps": lambda: trial.suggest_int("n_steps", 1, 10),
        "double": lambda: trial.suggest_categorical("double", [True, False]),
        "dueling": lambda: trial.suggest_categorical("dueling", [True, False]),
        "tau": lambda: trial.suggest_categorical("tau", [1.0, 0.5, 0.1]),
        "target_update_interval": lambda: trial.suggest_int("target_update_interval", 32, 4000, log=True),
        "exploration_fraction": lambda: trial.suggest_float("exploration_fraction", 0.02, 0.4, log=True),
        "exploration_final_eps": lambda: trial.suggest_float("exploration_final_eps", 0.002, 0.1, log=True),
    }
    if not images and entry.get("policy") != auto.NAME:  # whose network follows the spaces
        draws["policy_kwargs"] = lambda: trial.suggest_categorical("net_arch", list(_NET_ARCHS))
    if not images and "gradient_steps" not in pinned:
        draws["train_freq"] = lambda: trial.suggest_int("train_freq", 1, 16, log=True)
    for name, draw in draws.items():
        if name not in {*pinned, *idle_decay_settings(entry | pinned)}:
            draw()
    if "train_freq" in trial.params:
        trial.suggest_int("subsample_steps", 1, 8, log=True)

    # A policy or a buffer of the user's own may refuse these.
    stock_policy = entry.get("policy", "MlpPolicy") in (auto.NAME, *NDQN.policy_aliases)
    ensemble = checked({"ensemble": (entry | pinned).get("ensemble", 1)})["ensemble"]
    applies = {
        "prioritized": not (entry.get("replay_buffer_class") or (entry | pinned).get("sampler")),
        "noisy": stock_policy and (ensemble == 1 or ensemble["shared"]),
        "augment": images,
    }
    for name, (setting, draw_setting) in _SWITCHES.items():
        if applies.get(name, True) and name not in pinned and trial.suggest_categorical(name, [False, True]):
            draw_setting(trial, f"{name}_{setting}")
    if stock_policy and "head" not in pinned and pinned.get("loss", "huber") == "huber":
        _draw_head(trial, clipped_rewards=images)
    _draw_loss(trial, entry | pinned | trial.params, pinned)
    return convert(trial.params)


def _draw_head(trial: Trial, clipped_rewards: bool) -> None:
    kind = trial.suggest_categorical("head", ["scalar", "c51", "qr", "iqn"])
    if kind == "c51":
        trial.suggest_float("c51_limit", 3.0, 30.0 if clipped_rewards else 1000.0, log=True)
    elif kind == "qr":
        trial.suggest_int("qr_quantiles", 8, 64, log=True)


def _draw_loss(trial: Trial, settings: Entry, pinned: Entry) -> None:
    head = settings.get("head", "scalar")
    kind, loss = head["kind"] if isinstance(head, dict) else head, pinned.get("loss", "huber")
    if kind == "scalar" and "loss" not in pinned:
        loss = trial.suggest_categorical("loss", ["huber", "mse"])
    if kind != "c51" and loss == "huber" and "huber_delta" not in pinned:
        trial.suggest_float("huber_delta", 0.3, 10.0, log=True)


def convert(params: Entry) -> Entry:
    """Turn a trial's parameters, which are named as in the Zoo's search for DQN, into arguments of NDQN."""
    settings = dict(params)
    if "one_minus_gamma" in settings:
        settings["gamma"] = 1 - settings.pop("one_minus_gamma")
    if "batch_size_pow" in settings:
        settings["batch_size"] = 2 ** settings.pop("batch_size_pow")
    if "subsample_steps" in settings:
        settings["gradient_steps"] = max(settings["train_freq"] // settings.pop("subsample_steps"), 1)
    if "net_arch" in settings:
        settings["policy_kwargs"] = {"net_arch": list(_NET_ARCHS[settings.pop("net_arch")])}
    for name, (setting, _) in _SWITCHES.items():
        if f"{name}_{setting}" in settings:
            settings[name] = {setting: settings.pop(f"{name}_{setting}")}
    if settings.get("head", "scalar") != "scalar":
        settings["loss"] = "huber"  # the entry may say "mse", which only the scalar head takes
    if "c51_limit" in settings:
        limit = settings.pop("c51_limit")
        settings["head"] = {"kind": "c51", "v_min": -limit, "v_max": limit}
    if "qr_quantiles" in settings:
        settings["head"] = {"kind": "qr", "quantiles": settings.pop("qr_quantiles")}
    return settings
