"""The Mlp, Cnn and MultiInput policies: SB3's, with our Q-network."""

import warnings
from collections.abc import Mapping
from copy import copy
from operator import attrgetter
from typing import Any, Self, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import get_device
from stable_baselines3.dqn import policies as dqn
from torch import nn

from sb3_ndqn.acting.predictor import values_by_head
from sb3_ndqn.acting.weights import PlayingWeights, resting_copy
from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.config.extensions import Kind, class_of, is_own, require_callable, settings_of
from sb3_ndqn.config.options import NETWORK_OPTIONS
from sb3_ndqn.encoding.gate import LAYERS, Gate, RefusedError
from sb3_ndqn.encoding.torch_file import read_torch_file
from sb3_ndqn.networks.cell_codes import SMALLEST_PICTURE
from sb3_ndqn.networks.heads import Head
from sb3_ndqn.networks.inputs import blank_batch, extractor_space
from sb3_ndqn.networks.network import has_stock_forward
from sb3_ndqn.networks.q_network import QNetwork, take_network_options
from sb3_ndqn.networks.torch_private import player_of, q_net_of
from sb3_ndqn.networks.torsos import SHAPED_TORSOS, TORSOS
from sb3_ndqn.networks.watch import LayerWatch
from sb3_ndqn.spaces.actions import flat_actions
from sb3_ndqn.spaces.observations import Observation, by_key

NETWORK_KEYS = {"net_arch", "features_extractor_class", "features_extractor_kwargs"}
_CLASS_OPTIONS = {"torso": (BaseFeaturesExtractor,), "head": (Head,)}
_CLASS_ARGUMENTS = {"features_extractor_class": (BaseFeaturesExtractor,), "optimizer_class": (th.optim.Optimizer,)}


class NDQNPolicy(dqn.DQNPolicy):
    """The policy for vector observations, also named `MlpPolicy`, and the base class of the other two.

    It takes the arguments of SB3's `DQNPolicy`, such as `net_arch`, through `policy_kwargs`. Give the others, such as
    `dueling` and `head`, to `NDQN` itself, which passes them on.
    """

    q_net: QNetwork
    q_net_target: QNetwork
    default_extractor: type[BaseFeaturesExtractor] = FlattenExtractor
    _layers: LayerWatch | None = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        *,
        torso: Kind | None = None,
        keeps_average: bool = False,
        **kwargs: Any,
    ) -> None:
        self._extras = extras = take_network_options(kwargs)
        space = extractor_space(observation_space, extras)
        is_plain = all(extras[name] == NETWORK_OPTIONS[name] for name in ("dueling", "noisy", "ensemble", "head"))
        if torso is None and not is_plain and self.default_extractor is NatureCNN and not NETWORK_KEYS & kwargs.keys():
            # As in the papers, the layer of 512 belongs to each stream, where SB3 has it in the extractor.
            torso = {"kind": "nature"}
        if torso is not None:
            kwargs = _with_torso(kwargs, torso, space, extras["recurrent"])
        kwargs.setdefault("features_extractor_class", self.default_extractor)
        if kwargs["features_extractor_class"] in (NatureCNN, CombinedExtractor):
            _require_pictures(space)
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        if keeps_average:
            self.q_net_average = resting_copy(self.q_net)
        self._layers = LayerWatch(self)

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto", *, trust: bool = False) -> Self:
        """Open a file of `save`. No code in it runs, unless you `trust` it."""
        saved = read_torch_file(path, trust)
        if not isinstance(saved, dict) or not saved.keys() >= {"data", "state_dict"}:
            raise ValueError(f"{path} is no file of a policy's `save`. Check the path.")
        arguments = _admitted_arguments(saved["data"], Gate(path, trust))
        policy = cls(**arguments, lr_schedule=cls._dummy_schedule)
        policy.load_state_dict(saved["state_dict"])
        return policy.to(get_device(device))

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        space = extractor_space(self.observation_space, self._extras)
        actions: list[Any] = [self.action_space] if self.features_extractor_class in SHAPED_TORSOS else []
        return self.features_extractor_class(space, *actions, **self.features_extractor_kwargs)

    def make_q_net(self) -> QNetwork:
        net_args = self._update_features_extractor(self.net_args, features_extractor=None)
        return QNetwork(**net_args, **self._extras).to(self.device)

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Choose actions as SB3 does, but a recurrent network takes and returns its state."""
        if not self._extras["recurrent"]:
            return super().predict(observation, state, episode_start, deterministic)
        weights = PlayingWeights(self, may_use_kernels=False)
        q_values, is_batch, state = values_by_head(weights, observation, state, episode_start, deterministic)
        flat = flat_actions(self.action_space)
        actions = flat.from_index(flat.best(q_values[:, 0]))
        return actions if is_batch else actions.squeeze(0), state

    def _predict(self, obs: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        is_replaced = "_predict" in vars(self.q_net)  # by the user, whose method must not be passed over
        return cast(QNetwork, self.q_net if is_replaced else player_of(self))._predict(obs, deterministic)

    def train(self, mode: bool = True) -> Self:
        """Switch modes as torch does, but keep the averaged network in evaluation mode."""
        super().train(mode)
        if mode and self._keeps_average:
            player_of(self).eval()
        return self

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load weights with or without an average. A missing average starts as a copy of their online network."""
        return super().load_state_dict(_with_average(state_dict, self._keeps_average), strict, assign)

    @property
    def _keeps_average(self) -> bool:
        return player_of(self) is not self.q_net

    def set_training_mode(self, mode: bool) -> None:
        if not mode and (self._layers is None or self._layers.sees_change()):
            self._take_in_new_layers()
        elif self.training != mode or q_net_of(self).training != mode:  # a switch visits every module
            super().set_training_mode(mode)

    def _take_in_new_layers(self) -> None:
        """Put all networks into evaluation mode. A layer that a user has added is in training mode until then."""
        self._layers = LayerWatch(self)
        super().set_training_mode(False)
        self.q_net_target.eval()
        player_of(self).eval()
        for network in (self.q_net, self.q_net_target):
            if isinstance(network, QNetwork):
                network.choose_memory_format()

    def _get_constructor_parameters(self) -> Settings:
        average = {"keeps_average": True} if self._keeps_average else {}
        return super()._get_constructor_parameters() | self._extras | average


def admit_policy_argument(name: str, saved: object, gate: Gate) -> object:
    """Let in one of a policy's arguments from a file, with classes of the kind that it takes."""
    if name in _CLASS_OPTIONS:
        return gate.admit_option(saved, _CLASS_OPTIONS[name])
    return gate.admit(saved, _CLASS_ARGUMENTS.get(name, LAYERS))


def _admitted_arguments(saved: Settings, gate: Gate) -> Settings:
    try:
        return {name: admit_policy_argument(name, item, gate) for name, item in saved.items() if name != "lr_schedule"}
    except RefusedError as error:
        raise gate.explained(error, "an argument of its policy", "Build the policy yourself.") from error


def _with_average(weights: Mapping[str, Any], is_wanted: bool) -> StateDict:
    fitted = copy(cast(StateDict, weights))  # with the metadata that torch hangs on it
    for key, tensor in weights.items():
        network, _, name = key.partition(".")
        if is_wanted and network == "q_net":
            fitted.setdefault(f"q_net_average.{name}", tensor)
        elif not is_wanted and network == "q_net_average":
            del fitted[key]
    return fitted


def _require_pictures(space: spaces.Space) -> None:
    for part in by_key(space).values():
        if is_image_space(part) and min(part.shape[1:]) < SMALLEST_PICTURE:
            raise ValueError(
                f"Images of shape {part.shape} are too small for SB3's convolutions, which need {SMALLEST_PICTURE} "
                'pixels a side. For a grid such as MiniGrid\'s, use the policy "auto", or cell_codes=True.'
            )


def _with_torso(policy_kwargs: Kind, torso: Kind, space: spaces.Space, recurrent: Any) -> Kind:
    extractor, settings = class_of("torso", torso, BaseFeaturesExtractor, TORSOS), settings_of(torso)
    if is_own(torso["kind"]):
        _probe_torso(extractor, settings, space)
    hidden = {"net_arch": list(extractor.hidden)} if hasattr(extractor, "hidden") else {}
    if recurrent and not hidden.get("net_arch"):  # what is remembered must meet what is seen in a hidden layer
        hidden = {"net_arch": [recurrent["size"]]}
    defaults = hidden | {"activation_fn": nn.PReLU if torso.get("activation") == "prelu" else nn.ReLU}
    return defaults | policy_kwargs | {"features_extractor_class": extractor, "features_extractor_kwargs": settings}


@th.no_grad()
def _probe_torso(extractor: type[BaseFeaturesExtractor], settings: Kind, space: spaces.Space) -> None:
    require_callable("torso", extractor, "Torso(observation_space, **settings)", space, **settings)
    with th.random.fork_rng(devices=[]):
        torso = extractor(space, **settings).eval()
        found = getattr(torso(preprocess_obs(blank_batch(space, 2, th.device("cpu")), space)), "shape", None)
    if found != (2, torso.features_dim):
        raise ValueError(
            f"torso must return a tensor of shape [batch, features_dim], which is [2, {torso.features_dim}] for a "
            f"batch of 2. Got {'no tensor' if found is None else f'shape {list(found)}'}."
        )


MlpPolicy = NDQNPolicy


class CnnPolicy(NDQNPolicy):
    """The policy for images. Unless `torso` names another network, it has the convolutions of the Nature paper."""

    default_extractor = NatureCNN


class MultiInputPolicy(NDQNPolicy):
    """The policy for `Dict` observations. As in SB3, images go through convolutions, and the rest is flattened."""

    default_extractor = CombinedExtractor


# Code and files made for DQN name SB3's classes.
_REPLACEMENTS: dict[type, type[NDQNPolicy]] = {
    dqn.MlpPolicy: MlpPolicy,
    dqn.CnnPolicy: CnnPolicy,
    dqn.MultiInputPolicy: MultiInputPolicy,
}


def make_policy(
    policy_class: type[BasePolicy],
    policy_kwargs: Kind,
    options: Mapping[str, object],
    observation_space: spaces.Space,
    action_space: spaces.Discrete,
    lr_schedule: Schedule,
) -> dqn.DQNPolicy:
    policy_class = _REPLACEMENTS.get(policy_class, policy_class)
    extras: Kind = {name: options[name] for name in NETWORK_OPTIONS}
    if misplaced := sorted(extras.keys() & policy_kwargs.keys()):
        raise ValueError(f"Pass {misplaced[0]} as an argument of NDQN itself, not in policy_kwargs.")
    if options["torso"] is not None and policy_kwargs.keys() & (NETWORK_KEYS - {"net_arch"}):
        raise ValueError("torso and the features extractor in policy_kwargs both set the network. Drop one of them.")
    if not issubclass(policy_class, NDQNPolicy):
        ignored = [name for name, value in extras.items() if value != NETWORK_OPTIONS[name]]
        ignored += ["average_weights"] if options["average_weights"] else []
        ignored += ["branches"] if isinstance(action_space, spaces.MultiDiscrete) else []
        message = (
            f"{policy_class.__name__} builds its own network, so {', '.join(ignored)} will have no effect. "
            "Subclass a policy of sb3_ndqn instead, or switch that off."
        )
        if ignored == ["dueling"]:  # it is on by default, so code written for DQN gets here
            warnings.warn(message, stacklevel=2)
        elif ignored:
            raise ValueError(message)
        extras = {}
    elif options["average_weights"]:
        extras["keeps_average"] = True
    policy = cast(dqn.DQNPolicy, policy_class(observation_space, action_space, lr_schedule, **policy_kwargs, **extras))
    built = cast(QNetwork, policy.q_net).options if has_stock_forward(policy.q_net) else {}
    for name in ("head", "noisy", "ensemble", "autoscale", "recurrent"):
        if options[name] not in (NETWORK_OPTIONS[name], built.get(name, NETWORK_OPTIONS[name])):
            raise ValueError(
                f"{policy_class.__name__} has a Q-network of its own, which leaves out {name}. "
                "Put your layers in a features extractor instead, or switch that off."
            )
    return policy


_STOCK_CHOOSERS = {
    NDQNPolicy.predict,
    NDQNPolicy._predict,
    dqn.DQNPolicy.predict,
    dqn.DQNPolicy._predict,
    QNetwork._predict,
    dqn.QNetwork._predict,
}
_function_of = attrgetter("__func__")


def chooses_own_actions(policy: dqn.DQNPolicy) -> bool:
    """Say whether the user has overridden one of the methods on the way from `predict` to the network."""
    q_net = q_net_of(policy)
    try:
        return not _STOCK_CHOOSERS.issuperset(map(_function_of, (policy.predict, policy._predict, q_net._predict)))
    except AttributeError:  # it is no method
        return True
