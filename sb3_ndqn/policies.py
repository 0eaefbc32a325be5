"""The Mlp, Cnn and MultiInput policies: SB3's, with our Q-network."""

import warnings
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn import policies as dqn
from torch import nn

from sb3_ndqn.common.images import shrunk_space
from sb3_ndqn.networks.q_network import QNetwork, has_stock_forward
from sb3_ndqn.networks.torsos import TORSOS
from sb3_ndqn.settings import NETWORK_OPTIONS

_NETWORK_KEYS = {"net_arch", "features_extractor_class", "features_extractor_kwargs"}


class NDQNPolicy(dqn.DQNPolicy):
    """Takes the arguments of SB3's DQNPolicy by keyword. `NDQN` passes on those that it adds."""

    q_net: QNetwork
    q_net_target: QNetwork
    default_extractor: type[BaseFeaturesExtractor] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        *,
        dueling: bool = False,
        downscale: int = 1,
        center_frames: bool = False,
        torso: dict[str, Any] | None = None,
        head: dict[str, Any] | None = None,
        noisy: Any = False,
        ensemble: Any = 1,
        **kwargs: Any,
    ) -> None:
        self._extras: dict[str, Any] = {"dueling": dueling, "downscale": downscale, "center_frames": center_frames}
        self._extras |= {"head": head, "noisy": noisy, "ensemble": ensemble}
        is_plain = not dueling and not noisy and ensemble == 1 and head in (None, NETWORK_OPTIONS["head"])
        if torso is None and not is_plain and self.default_extractor is NatureCNN and not _NETWORK_KEYS & kwargs.keys():
            # As in the papers, the layer of 512 belongs to each stream, where SB3 has it in the extractor.
            torso = {"kind": "nature"}
        if torso is not None:
            extractor, settings = TORSOS[torso["kind"]], {key: value for key, value in torso.items() if key != "kind"}
            activation = nn.PReLU if torso.get("activation") == "prelu" else nn.ReLU
            kwargs = {"net_arch": list(extractor.hidden), "activation_fn": activation, **kwargs}
            kwargs |= {"features_extractor_class": extractor, "features_extractor_kwargs": settings}
        kwargs.setdefault("features_extractor_class", self.default_extractor)
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        space = shrunk_space(self.observation_space, self._extras["downscale"])
        return self.features_extractor_class(space, **self.features_extractor_kwargs)

    def make_q_net(self) -> QNetwork:
        net_args = self._update_features_extractor(self.net_args, features_extractor=None)
        return QNetwork(**net_args, **self._extras).to(self.device)

    def set_training_mode(self, mode: bool) -> None:
        if self.training != mode or self.q_net.training != mode:  # a switch visits every module
            super().set_training_mode(mode)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self._extras


MlpPolicy = NDQNPolicy


class CnnPolicy(NDQNPolicy):
    default_extractor = NatureCNN


class MultiInputPolicy(NDQNPolicy):
    default_extractor = CombinedExtractor


# Code and files made for DQN name SB3's classes.
_REPLACEMENTS: dict[type, type[NDQNPolicy]] = {
    dqn.MlpPolicy: MlpPolicy,
    dqn.CnnPolicy: CnnPolicy,
    dqn.MultiInputPolicy: MultiInputPolicy,
}


def make_policy(model: Any) -> dqn.DQNPolicy:
    """The policy for an NDQN's spaces and checked settings."""
    policy_class = _REPLACEMENTS.get(model.policy_class, model.policy_class)
    extras = {name: getattr(model, name) for name in NETWORK_OPTIONS}
    if misplaced := sorted(extras.keys() & model.policy_kwargs.keys()):
        raise ValueError(f"Pass {misplaced[0]} as an argument of NDQN itself, not in policy_kwargs.")
    if model.torso is not None and model.policy_kwargs.keys() & (_NETWORK_KEYS - {"net_arch"}):
        raise ValueError("torso and the features extractor in policy_kwargs both set the network. Drop one of them.")
    if not issubclass(policy_class, NDQNPolicy):
        ignored = [name for name, value in extras.items() if value != NETWORK_OPTIONS[name]]
        message = (
            f"{policy_class.__name__} builds its own network, so {', '.join(ignored)} will have no effect. "
            "Subclass a policy of sb3_ndqn instead, or switch that off."
        )
        if ignored == ["dueling"]:  # it is on by default, so code written for DQN gets here
            warnings.warn(message, stacklevel=2)
        elif ignored:
            raise ValueError(message)
        extras = {}
    policy = policy_class(
        model.observation_space, model._actions.flat, model.lr_schedule, **model.policy_kwargs, **extras
    )
    for name in ("head", "noisy", "ensemble"):
        if getattr(model, name) != NETWORK_OPTIONS[name] and not _builds(policy.q_net, name, getattr(model, name)):
            raise ValueError(
                f"{policy_class.__name__} has a Q-network of its own, which leaves out {name}. "
                "Put your layers in a features extractor instead, or switch that off."
            )
    return policy


def _builds(network: Any, name: str, value: Any) -> bool:
    return has_stock_forward(network) and network._extras[name] == value
