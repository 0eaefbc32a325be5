"""The network from observations to Q-values."""

from typing import Any, Literal, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn import policies as dqn
from torch import Tensor, nn

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.extensions import Kind
from sb3_ndqn.config.kinds import Ensemble, Noisy, Recurrent
from sb3_ndqn.devices import upload
from sb3_ndqn.networks import torch_private
from sb3_ndqn.networks.ensemble import Prior, make_ensemble_stream, vote
from sb3_ndqn.networks.heads import CategoricalHead, Head, ImplicitQuantileHead, is_in_value_units, make_head, midpoints
from sb3_ndqn.networks.inputs import InputLayer, blank_batch
from sb3_ndqn.networks.layers import initialise
from sb3_ndqn.networks.memory import Memory
from sb3_ndqn.networks.network import NO_DRAWS, Draws, Random
from sb3_ndqn.networks.noisy import draw_noise, make_noisy
from sb3_ndqn.networks.scales import RAW, Units, ValueScale
from sb3_ndqn.networks.streams import DuelingStreams, FractionEmbedding, Stream, make_stream
from sb3_ndqn.networks.torsos import Torso
from sb3_ndqn.networks.value_range import ValueRange, regrid
from sb3_ndqn.spaces.observations import by_key, from_keys, image_keys
from sb3_ndqn.transition import Sample, Sequences


class QNetwork(dqn.QNetwork):
    """With the defaults here, its weights have SB3's names and shapes."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
        dueling: bool = False,
        downscale: int = 1,
        center_frames: bool = False,
        head: Kind | None = None,
        noisy: Noisy | Literal[False] = False,
        ensemble: Ensemble | Literal[1] = 1,
        cell_codes: bool = False,
        autoscale: bool = False,
        recurrent: Recurrent | Literal[False] = False,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor, features_dim, net_arch, activation_fn, normalize_images
        )
        self.options: dict[str, object] = {"dueling": dueling, "downscale": downscale, "center_frames": center_frames}
        self.options |= {"head": head, "noisy": noisy, "ensemble": ensemble}
        self.options |= {"cell_codes": cell_codes, "autoscale": autoscale, "recurrent": recurrent}
        self.inputs = InputLayer(observation_space, normalize_images, downscale, center_frames, cell_codes, autoscale)
        if self.inputs.scale is not None:
            self.inputs.scale.by_channel = any(isinstance(each, nn.Conv2d) for each in features_extractor.modules())
        self.head = make_head(head or {"kind": "scalar"})
        self.value_scale = _value_scale(self.head, autoscale)
        self.has_scales = self.value_scale is not None or self.inputs.scale is not None
        self.memory = Memory(features_dim, recurrent["size"]) if recurrent else None
        self.embedding: FractionEmbedding | None = None
        self._ensemble = None if ensemble == 1 else ensemble
        self.heads = 1 if ensemble == 1 else ensemble["heads"]
        streams = self._make_streams(dueling)
        self.noise_width = make_noisy(streams, **noisy) if noisy else 0
        if isinstance(features_extractor, Torso):
            _follow_torso(streams, features_extractor)
        self.q_net = DuelingStreams(*streams) if dueling else streams[0]  # type: ignore[assignment]
        self.prior: Prior | None = None
        if self._ensemble and self._ensemble["prior_scale"]:
            stream = self._make_stream(features_dim, self.net_arch, int(action_space.n), None)
            takes_floats = any(np.dtype(part.dtype).kind == "f" for part in by_key(observation_space).values())
            self.prior = Prior(features_extractor, stream, self._ensemble["prior_scale"], takes_floats)
        self.choose_memory_format()

    def forward(self, obs: PyTorchObs) -> Tensor:
        """The Q-values, without noise. Those of an ensemble are the mean of its heads'."""
        return self.mean_of_heads(self.q_values_of(self.outputs(self.inputs(obs))))

    stock_forward = forward  # by which `as_network` tells that a subclass has its own

    @property
    def units(self) -> Units:
        return RAW if self.value_scale is None else self.value_scale.units

    def next_outputs(self, sample: Sample) -> Tensor:
        """The head's outputs for a sample's next observations."""
        if (sequences := sample.sequences) is None:
            return self.outputs(self.inputs(sample.next_observations))
        features = self.remembering(self.inputs(sequences.observations), sequences)
        return self.from_features(features[sequences.after])

    def q_values_of(self, outputs: Tensor) -> Tensor:
        """The Q-values that the head's outputs stand for, in the env's units."""
        q_values = self.head.q_values(outputs)
        return q_values if self.value_scale is None else self.value_scale(q_values)

    def mean_of_heads(self, rows: Tensor) -> Tensor:
        """[B * K, ...] -> [B, ...], for an ensemble of K."""
        return rows if self.heads == 1 else rows.unflatten(0, (-1, self.heads)).mean(dim=1)

    @th.no_grad()
    def convert_outputs(self, old: Units, new: Units) -> None:
        """Change the last layers so that they give the same Q-values in the new units."""
        last: Any = self.q_net
        layers: list[Any] = [
            stream[-1] for stream in ((last.value, last.advantage) if isinstance(last, DuelingStreams) else [last])
        ]
        if isinstance(self.head, CategoricalHead):
            regrid(layers, self.heads, self.head.atoms, old, new)
            return
        for layer in layers:
            for parameter in layer.parameters():
                parameter.mul_(old.deviation / new.deviation)
        layers[0].bias.add_((old.mean - new.mean) / new.deviation)

    def by_head(self, obs: PyTorchObs, rng: Random | None = None) -> Tensor:
        """Each head's Q-values, [B, K, A]. Given a generator, each row has noise of its own."""
        return self.q_values_of(self.outputs(self.inputs(obs), self._own_noise(obs, rng))).unflatten(
            0, (-1, self.heads)
        )

    def step(self, obs: PyTorchObs, state: Tensor, rng: Random | None = None) -> tuple[Tensor, Tensor]:
        """`by_head` for a recurrent network, with the state that follows."""
        assert self.memory is not None
        features, state = self.memory(self._features(self.inputs(obs)), state)
        return self.q_values_of(self.from_features(features, self._own_noise(obs, rng)))[:, None], state

    def outputs(self, inputs: PyTorchObs, draws: Draws = NO_DRAWS) -> Tensor:
        """The head's outputs for what `self.inputs` returned, so that two networks can share that work.

        A recurrent network takes each as the first of an episode.
        """
        features = self._features(inputs)
        outputs = self.from_features(features if self.memory is None else self.memory(features, None)[0], draws)
        if self.prior is None:
            return outputs
        return self.head.raised(outputs, self.prior(_unshared(inputs, self.features_extractor)))

    def remembering(self, inputs: PyTorchObs, sequences: Sequences) -> Tensor:
        """A recurrent network's features, for the inputs that the observations of the sequences gave."""
        assert self.memory is not None
        return self.memory.unroll(self._features(inputs), sequences)

    def from_features(self, features: Tensor, draws: Draws = NO_DRAWS) -> Tensor:
        if self.embedding is not None:
            if (fractions := draws.fractions) is None:
                fractions = midpoints(self.head.acting_quantiles, features.device)  # type: ignore[attr-defined]
            features = self.embedding(features, fractions)
        return self.q_net(features) if draws.noise is None else self.q_net(features, draws.noise)

    def draw(self, rows: int, rng: np.random.Generator) -> Draws:
        """For a pass of an update. Its rows share their noise."""
        fractions = None
        if self.embedding is not None:
            shape = (rows, self.head.quantiles)  # type: ignore[attr-defined]
            fractions = upload(rng.random(shape, np.float32), self.device)
        return Draws(self._noise(1, rng) if self.noise_width else None, fractions)

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> Tensor:
        return features_extractor(self.inputs(obs))

    def _predict(self, observation: PyTorchObs, deterministic: bool = True, rng: Random = np.random) -> Tensor:
        if self.heads > 1:
            actions = vote(self.by_head(observation, None if deterministic else rng))
        elif deterministic or not self.noise_width:
            actions = self(observation).argmax(dim=1)
        else:
            actions = self.by_head(observation, rng)[:, 0].argmax(dim=1)
        return actions + int(self.action_space.start)

    def _features(self, inputs: PyTorchObs) -> Tensor:
        extractor = self.features_extractor
        return extractor(_unshared(inputs, extractor))

    def _own_noise(self, obs: PyTorchObs, rng: Random | None) -> Draws:
        if rng is None or not self.noise_width:
            return NO_DRAWS
        return Draws(self._noise(len(next(iter(by_key(obs).values()))), rng))

    def _noise(self, rows: int, rng: Random) -> Tensor:
        return upload(draw_noise(rng, rows, self.noise_width), self.device)

    def _make_streams(self, dueling: bool) -> list[Stream]:
        """The value stream if there is one, then the stream of actions."""
        width, hidden, atoms = (
            self.features_dim if self.memory is None else self.memory.width,
            self.net_arch,
            self.head.size,
        )
        if isinstance(self.head, ImplicitQuantileHead):
            # Fractions multiply the input of the last hidden layer, but never a raw observation, which may be zero.
            shared = max(len(hidden) - 1, int(isinstance(self.features_extractor, FlattenExtractor)))
            self.embedding = FractionEmbedding(width, hidden[:shared], self.head.cosines, self.activation_fn)
            width, hidden = self.embedding.width, hidden[shared:]
        if atoms is None and self.embedding is None and self._ensemble is None and self.memory is None:
            actions = Stream(*self.q_net)  # as SB3 built it, so that a seed gives DQN's weights
        else:
            actions = self._make_stream(width, hidden, int(self.action_space.n), atoms)
        return [self._make_stream(width, hidden, 1, atoms), actions] if dueling else [actions]

    def _make_stream(self, width: int, hidden: list[int], actions: int, atoms: int | None) -> Stream:
        if self._ensemble is None:
            return make_stream(width, hidden, actions, atoms, self.activation_fn)
        shared = self._ensemble["shared"]
        if not (shared or hidden):
            raise ValueError("shared=False of ensemble finds no hidden layer to separate. Add a layer to net_arch.")
        return make_ensemble_stream(width, hidden, actions, atoms, self.activation_fn, self.heads, shared)

    def _get_constructor_parameters(self) -> Settings:
        return super()._get_constructor_parameters() | self.options

    def choose_memory_format(self) -> None:
        """A user's extractor may call `view`, which fails on channels-last tensors."""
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


def _value_scale(head: Head, autoscale: bool) -> ValueScale | None:
    if isinstance(head, CategoricalHead) and head.follows_values:
        return ValueRange()
    return ValueScale() if autoscale and is_in_value_units(head) else None


def _unshared(inputs: PyTorchObs, extractor: nn.Module) -> PyTorchObs:
    """A user's extractor may change its input in place."""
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
    """Of a recurrent network's state. Any other has 0."""
    memory = torch_private.members(network)[0].get("memory") if isinstance(network, QNetwork) else None
    return 0 if memory is None else memory.state_width
