"""The network from observations to Q-values. B is the batch, A the actions, and K the heads of an ensemble."""

from typing import Any, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn import policies as dqn
from torch import Tensor, nn

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.options import NETWORK_OPTIONS
from sb3_ndqn.devices import upload
from sb3_ndqn.networks import torch_private
from sb3_ndqn.networks.branches import branches_of
from sb3_ndqn.networks.ensemble import Prior, make_ensemble_stream, vote
from sb3_ndqn.networks.heads import CategoricalHead, Head, ImplicitQuantileHead, make_head, midpoints
from sb3_ndqn.networks.inputs import InputLayer, blank_batch
from sb3_ndqn.networks.items import ItemsTorso, RowStreams, against_picking_rows
from sb3_ndqn.networks.layers import initialise
from sb3_ndqn.networks.memory import Memory
from sb3_ndqn.networks.network import NO_DRAWS, Draws, Random
from sb3_ndqn.networks.noisy import draw_noise, make_noisy
from sb3_ndqn.networks.operations import Operations
from sb3_ndqn.networks.scales import RAW, Units, ValueScale
from sb3_ndqn.networks.streams import DuelingStreams, FractionEmbedding, Stream, make_stream
from sb3_ndqn.networks.torsos import Torso
from sb3_ndqn.networks.value_range import ValueRange, regrid
from sb3_ndqn.spaces.observations import by_key, from_keys, image_keys
from sb3_ndqn.transition import Sequences


def take_network_options(arguments: Settings) -> Settings:
    """Remove the options of a QNetwork from `arguments`, and return them. A missing one leaves the network as SB3's."""
    return {name: arguments.pop(name, None) or plain for name, plain in NETWORK_OPTIONS.items() if name != "torso"}


class QNetwork(dqn.QNetwork):
    """Takes the arguments of SB3's QNetwork, and NDQN's network options. Without those, it has SB3's weights."""

    def __init__(self, observation_space: spaces.Space, action_space: Any, *args: Any, **kwargs: Any) -> None:
        options = take_network_options(kwargs)
        self.output_count = spaces.flatdim(action_space)  # for each atom
        super().__init__(observation_space, spaces.Discrete(self.output_count), *args, **kwargs)
        self.action_space = action_space
        self.branches = branches_of(action_space)
        self.options = options
        extractor = self.features_extractor
        self.inputs = InputLayer(self.observation_space, self.normalize_images, options, extractor)
        if self.inputs.scale is not None:
            self.inputs.scale.by_channel = any(isinstance(each, nn.Conv2d) for each in extractor.modules())
        self.head = make_head(options["head"])
        self.value_scale = _value_scale(self.head, options["autoscale"])
        self.memory = Memory(self.features_dim, options["recurrent"]["size"]) if options["recurrent"] else None
        self.embedding: FractionEmbedding | None = None
        self.heads = 1 if options["ensemble"] == 1 else options["ensemble"]["heads"]
        picks_rows = isinstance(extractor, ItemsTorso) and extractor.tables.picked
        if picks_rows and (name := against_picking_rows(options)):
            raise ValueError(
                f'The actions pick rows of a table, and torso="items" has no network for that with '
                f'{name}={options[name]!r}. Leave {name} out, or set torso="mlp".'
            )
        streams = [] if picks_rows else self._make_streams()
        self.noise_width = make_noisy(streams, **options["noisy"]) if options["noisy"] else 0
        if isinstance(extractor, Torso):
            _follow_torso(streams, extractor)
        self.q_net: Any
        if picks_rows:
            self.q_net = RowStreams(cast(ItemsTorso, extractor), self.net_arch, self.activation_fn)
        else:
            self.q_net = (
                DuelingStreams(streams[0], streams[1], self.branches.sizes) if options["dueling"] else streams[0]
            )
        self.prior: Prior | None = None
        if self.heads > 1 and (prior_scale := options["ensemble"]["prior_scale"]):
            stream = self._make_stream(self.features_dim, self.net_arch, self.output_count, None)
            self.prior = Prior(extractor, stream, prior_scale, self.observation_space)
        self.choose_memory_format()

    def forward(self, obs: PyTorchObs) -> Tensor:
        """Return the Q-values, without noise. Those of an ensemble are the mean of its heads'."""
        return self.mean_of_heads(self.q_values_of(self.outputs(self.inputs(obs))))

    stock_forward = forward  # by which `as_network` tells that a subclass has its own

    def outputs(self, inputs: PyTorchObs, draws: Draws = NO_DRAWS) -> Tensor:
        """Return the head's outputs for what `self.inputs` gave, with a row for each observation and each of K.

        A recurrent network takes each observation as the first of an episode.
        """
        features = self._features(inputs)
        outputs = self.from_features(features if self.memory is None else self.memory(features, None)[0], draws)
        if self.prior is None:
            return outputs
        return self.head.raised(outputs, self.prior(_unshared(inputs, self.features_extractor)))

    def state_operations(self, operations: Operations, source: str) -> str:
        """State `outputs`, or for a recurrent network `remembering`."""
        features = operations.apply(self.features_extractor, source)
        if self.prior is not None:
            return operations.add("other", features, text="the prior of ensemble")
        if self.memory is not None:
            return operations.apply(self.memory, features)
        return self.state_from_features(operations, features)

    def state_from_features(self, operations: Operations, features: str) -> str:
        if self.embedding is not None:
            features = operations.apply(self.embedding, features)
        return operations.apply(self.q_net, features)

    def from_features(self, features: Tensor, draws: Draws = NO_DRAWS) -> Tensor:
        if self.embedding is not None:
            if (fractions := draws.fractions) is None:
                fractions = midpoints(self.head.acting_quantiles, features.device)  # type: ignore[attr-defined]
            features = self.embedding(features, fractions)
        return self.q_net(features) if draws.noise is None else self.q_net(features, draws.noise)

    def remembering(self, inputs: PyTorchObs, sequences: Sequences) -> Tensor:
        """Return a recurrent network's features for each observation of the sequences."""
        return cast(Memory, self.memory).unroll(self._features(inputs), sequences)

    @property
    def units(self) -> Units:
        """The units of the Q-values that the head finds in `outputs`."""
        return RAW if self.value_scale is None else self.value_scale.units

    def q_values_of(self, outputs: Tensor) -> Tensor:
        """Return the Q-values that the head's outputs stand for, in the env's units."""
        q_values = self.head.q_values(outputs)
        return q_values if self.value_scale is None else self.value_scale(q_values)

    def mean_of_heads(self, rows: Tensor) -> Tensor:
        """[B * K, ...] -> [B, ...]."""
        return rows if self.heads == 1 else rows.unflatten(0, (-1, self.heads)).mean(dim=1)

    def by_head(self, obs: PyTorchObs, rng: Random | None = None) -> Tensor:
        """Return each head's Q-values, [B, K, A]. Given a generator, each row has noise of its own."""
        draws = self.draw_for_acting(next(iter(by_key(obs).values())).shape[0], rng)
        if self.heads == 1 and draws is NO_DRAWS:
            return self(obs)[:, None]  # which calls the user's hooks
        return self.q_values_of(self.outputs(self.inputs(obs), draws)).unflatten(0, (-1, self.heads))

    def step(self, obs: PyTorchObs, state: Tensor, rng: Random | None = None) -> tuple[Tensor, Tensor]:
        """Return a recurrent network's Q-values, [B, 1, A], and its next state."""
        features, state = cast(Memory, self.memory)(self._features(self.inputs(obs)), state)
        draws = self.draw_for_acting(state.shape[0], rng)
        return self.q_values_of(self.from_features(features, draws))[:, None], state

    def draw(self, rows: int, rng: np.random.Generator) -> list[Draws]:
        """Draw the random numbers for an update's online pass, its pass for `double`, and the target network's.

        The rows of a pass share their noise. Fractions are drawn row by row, so one large draw equals several small.
        """
        noise: Any = [None] * 3
        fractions: Any = [None] * 3
        if self.noise_width:
            noise = draw_noise(rng, 3, self.noise_width)[:, None]
        if self.embedding is not None:
            shape = (rows, 3, self.head.quantiles)  # type: ignore[attr-defined]
            fractions = rng.random(shape, np.float32).swapaxes(0, 1)
        return list(map(Draws, noise, fractions))

    def draw_for_acting(self, rows: int, rng: Random | None) -> Draws:
        if rng is None or not self.noise_width:
            return NO_DRAWS
        return Draws(upload(draw_noise(rng, rows, self.noise_width), self.device))

    @th.no_grad()
    def convert_outputs(self, old: Units, new: Units) -> None:
        """Change the last layers so that they give the same Q-values in the new units."""
        layers: list[Any] = [stream[-1] for stream in self.q_net.modules() if isinstance(stream, Stream)]
        if isinstance(self.head, CategoricalHead):
            regrid(layers, self.heads, self.head.atoms, old, new)
            return
        for layer in layers:
            for parameter in layer.parameters():
                parameter.mul_(old.deviation / new.deviation)
        layers[0].bias.add_((old.mean - new.mean) / new.deviation)

    def choose_memory_format(self) -> None:
        """Give up channels-last images if the extractor fails on them, as one does that calls `view`."""
        if not image_keys(self.observation_space):
            return
        was_training = self.training
        self.eval()
        try:
            with th.no_grad():
                self.features_extractor(self.inputs(blank_batch(self.observation_space, 2, self.device)))
        except RuntimeError:
            self.inputs.memory_format = th.contiguous_format
        self.train(was_training)

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> Tensor:
        return features_extractor(self.inputs(obs))

    def _predict(self, observation: PyTorchObs, deterministic: bool = True, rng: Random = np.random) -> Tensor:
        indices = vote(self.by_head(observation, None if deterministic else rng), self.branches)
        return indices if self.branches.sizes else indices + int(self.action_space.start)

    def _features(self, inputs: PyTorchObs) -> Tensor:
        extractor = self.features_extractor
        return extractor(_unshared(inputs, extractor))

    def _make_streams(self) -> list[Stream]:
        """Make the value stream if there is one, and the stream of actions, in that order."""
        width = self.features_dim if self.memory is None else self.memory.width
        hidden, atoms = self.net_arch, self.head.size
        if isinstance(self.head, ImplicitQuantileHead):
            # Fractions multiply the input of the last hidden layer, but never a raw observation, which may be zero.
            shared = max(len(hidden) - 1, int(isinstance(self.features_extractor, FlattenExtractor)))
            self.embedding = FractionEmbedding(width, hidden[:shared], self.head.cosines, self.activation_fn)
            width, hidden = self.embedding.width, hidden[shared:]
        if atoms is None and self.embedding is None and self.heads == 1 and self.memory is None:
            actions = Stream(*self.q_net)  # as SB3 built it, so that a seed gives DQN's weights
        else:
            actions = self._make_stream(width, hidden, self.output_count, atoms)
        return [self._make_stream(width, hidden, 1, atoms), actions] if self.options["dueling"] else [actions]

    def _make_stream(self, width: int, hidden: list[int], actions: int, atoms: int | None) -> Stream:
        if self.heads == 1:
            return make_stream(width, hidden, actions, atoms, self.activation_fn)
        shared = self.options["ensemble"]["shared"]
        if not (shared or hidden):
            raise ValueError("shared=False of ensemble finds no hidden layer to separate. Add a layer to net_arch.")
        return make_ensemble_stream(width, hidden, actions, atoms, self.activation_fn, self.heads, shared)

    def _get_constructor_parameters(self) -> Settings:
        return super()._get_constructor_parameters() | self.options


def _value_scale(head: Head, autoscale: bool) -> ValueScale | None:
    if isinstance(head, CategoricalHead):
        return ValueRange() if head.follows_values else None
    # A subclass may give its outputs another meaning, so it does not inherit the flag.
    return ValueScale() if autoscale and vars(type(head)).get("outputs_are_values") else None


def _unshared(inputs: PyTorchObs, extractor: nn.Module) -> PyTorchObs:
    """Copy the inputs for a user's extractor, which may change them in place."""
    if type(extractor).__module__.startswith(("sb3_ndqn.", "stable_baselines3.")):
        return inputs
    return from_keys({key: part.clone() for key, part in by_key(inputs).items()})


@th.no_grad()
def _follow_torso(streams: list[Stream], torso: Torso) -> None:
    for *hidden, output in cast(list[Any], streams):
        initialise([*hidden, output] if torso.initialises_outputs else hidden, torso.init)
        for parameter in (output.weight, output.bias):  # and not the sigmas of noise
            parameter.mul_(torso.output_gain)


def state_width(network: nn.Module) -> int:
    """Return the width of a recurrent network's state, or 0 for any other network."""
    memory = torch_private.members(network)[0].get("memory") if isinstance(network, QNetwork) else None
    return 0 if memory is None else memory.state_width


def depends_on_mode(network: nn.Module) -> bool:
    """Say whether a pass in training mode drops out units or changes batch statistics."""
    has_statistics = any("running_" in name for name, _ in network.named_buffers())
    return has_statistics or any(isinstance(module, torch_private.DROPOUT) for module in network.modules())
