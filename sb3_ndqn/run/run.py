"""The Run: the counters and the parts of one model. Every way to train is a driver of its few verbs."""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ndqn.acting.other_sizes import predictor_for
from sb3_ndqn.acting.player import Exploring, Player
from sb3_ndqn.acting.predictor import Predictor
from sb3_ndqn.acting.weights import PlayingWeights
from sb3_ndqn.aliases import StateDict
from sb3_ndqn.config.options import Config
from sb3_ndqn.config.rules import check_with_envs, check_with_space
from sb3_ndqn.envs.adapters.last_step import is_stock_dummy
from sb3_ndqn.envs.adapters.realign import Realigner
from sb3_ndqn.envs.masks import find_masks
from sb3_ndqn.envs.recipes.record import EnvRecord
from sb3_ndqn.envs.source import Outcome, Source
from sb3_ndqn.envs.vec_source import VecEnvSource
from sb3_ndqn.learning.learner import Learner
from sb3_ndqn.learning.metrics import Metrics, require_finite_weights
from sb3_ndqn.learning.phases import PhaseClock
from sb3_ndqn.logged.tables.provenance import Provenance
from sb3_ndqn.logged.tables.table import Table
from sb3_ndqn.native.support import why_not_kernels
from sb3_ndqn.persistence.saved_code import Withheld
from sb3_ndqn.policies import make_policy
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.replay.making import make_replay
from sb3_ndqn.replay.replay import Replay
from sb3_ndqn.run import build
from sb3_ndqn.run.choices import Choices
from sb3_ndqn.run.gauge import Gauge
from sb3_ndqn.run.health import Health, largest_return
from sb3_ndqn.run.pacer import OF_THE_DECAY, Budget, Pacer, Schedules
from sb3_ndqn.run.play import Choice, Play
from sb3_ndqn.run.progress import Progress
from sb3_ndqn.spaces.checks import check_observation
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import Observation, is_row_of_floats
from sb3_ndqn.transition import is_exploring_actors

if TYPE_CHECKING:
    from sb3_ndqn.run.own_loop import OwnLoop

_OF_THE_UPDATE = {"loss", "extra_loss", "munchausen", "augment"}
_OF_THE_SCHEDULES = {"learning_rate", "epsilon", *OF_THE_DECAY}
# The parts whose `state_dict` a model's zip keeps, and those that a snapshot does.
IN_ZIPS = ("masks", "record", "choices", "budget", "pacer", "metrics")
IN_SNAPSHOTS = ("masks", "progress", "pacer", "player", "learner", "metrics", "health", "gauge", "crew")


class Crew(Protocol):
    """The processes that play copies of the env, under the option `actors`."""

    is_at_work: bool

    def watch(self, run: "Run") -> None:
        """Note what is done to the run's env from now on, for the copies to repeat."""

    def begin(self, run: "Run") -> None:
        """Get ready for a call of `learn`, before it resets the env."""

    def source(self, run: "Run", local: VecEnvSource) -> Source:
        """Return the source of their steps, or the `local` one if they are not at work."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


class Run:
    """Builds a model's parts, from the `saved` states of a zip if it was loaded, and takes its steps and updates."""

    replay: Replay

    def __init__(
        self, config: Config, site: build.Site, progress: Progress, choices: Choices, crew: Crew, saved: StateDict
    ) -> None:
        check_with_space(config, site.observation_space)
        self.config = config
        self.progress = progress
        self.choices = choices
        self.crew = crew
        self.n_envs = site.n_envs
        self.own_loop: OwnLoop | None = None
        self.withheld: dict[str, Withheld] = {}  # the settings of a zip that were not let in
        self.dict_options: list[str] = []  # those that the model shows as dicts, which the user may edit
        self.while_waiting: list[Callable[[], None]] = []  # called between steps, if those are late

        self.actions = build.make_actions(config, site.action_space)
        self.masks = Masks(self.actions, site.observation_space)
        self.record = EnvRecord(site.observation_space, site.action_space)
        self.budget = Budget()
        self.schedules = Schedules(config, progress)
        self.pacer = Pacer(self.budget, self.schedules)
        self.metrics = Metrics()
        self.clock = PhaseClock()
        self.health = Health()
        self.gauge = Gauge()
        self.realigner = Realigner()
        self.provenance = Provenance.from_state_dict(saved["table"]) if saved.get("table") else None
        self.table: Table | None = None  # the latest that went into the replay
        for name in IN_ZIPS if saved else ():
            getattr(self, name).load_state_dict(saved[name])
        if site.env is not None:
            build.check_cell_codes(config, unwrap_vec_normalize(site.env))
            find_masks(self.masks, site.env, was_reset=False)
            self.record.read_layout(site.env)

        guides = build.make_guides(config, site.observation_space, self.actions.count)
        buffer = site.replay_buffer
        self.use(
            site.env, build.make_buffer(config, site, self.actions, self.masks, guides) if buffer is None else buffer
        )
        if buffer is None and self.masks.apply:
            self.replay.require_masks()
        seed = np.random.randint(2**31)
        spaces, rates = (site.observation_space, self.actions.flat), self.schedules.by_name["lr_schedule"]
        self.policy = make_policy(site.policy_class, config.policy_kwargs, vars(config), *spaces, rates).to(site.device)
        may_use_kernels = why_not_kernels(config, site.device) is None
        weights = PlayingWeights(self.policy, may_use_kernels)
        self.player = Player(weights, self.actions, self.n_envs, config.exploration_repeat, guides)
        self.predictor = Predictor(self.policy, self.actions, self.masks, may_use_kernels)
        self.learner = Learner(self.policy, config, weights, self.metrics, self.clock, self._log_means)
        self.learner.check(config, self.masks.apply)
        if saved:
            self.player.load_state_dict(self.player.state_dict() | saved["player"])
        self.seed(seed)
        self._play: Play | None = None
        self._is_plain_play = False
        self._reason_told: str | None = ""  # for torch. It is None for the kernels, and empty before the first.
        crew.watch(self)

    # One step

    def act(self, warm_up: int) -> Choice:
        """Choose an action for each env. Before step `warm_up`, all are random."""
        play, step = self.play, self.progress.steps
        if (turn := play.source.turn()) is not None:
            self.clock.lap("env")
            if turn.is_after_gap:
                self.restart_episodes()
            return play.adopt(turn)
        epsilon = 1.0 if step < warm_up else self.progress.epsilon
        return play.act(Exploring(epsilon, self.pacer.exploration_progress(self.config, step)))

    def observe(self, buffer_actions: np.ndarray, outcome: Outcome, buffer: ReplayBuffer) -> None:
        """Learn what the actions led to."""
        if not is_exploring_actors(outcome.infos):
            self.progress.note_games(outcome.infos, outcome.dones)
        self.store(buffer_actions, outcome, buffer)
        self.progress.note_remaining()
        self.advance()

    def update_if_due(self, rollout_steps: int, train: Callable[..., None]) -> None:
        """Take the updates that follow a rollout, through the model's `train`, which a subclass may override."""
        config = self.config
        updates = config.gradient_steps if config.gradient_steps >= 0 else rollout_steps
        if self.progress.steps > self.warm_up and updates > 0:
            train(gradient_steps=updates, batch_size=config.batch_size)

    def store(self, buffer_actions: np.ndarray, outcome: Outcome, buffer: ReplayBuffer) -> None:
        progress, warm_up = self.progress, self.warm_up
        transition = self.play.observe(buffer_actions, outcome)
        if (row := self.realigner.to_store(transition)) is not None:
            (self.replay if buffer is self.replay_buffer else self._replay_of(buffer)).add(row)
        self.pacer.wait_for_rewards(self.config.wait_for_rewards, transition.rewards, progress.steps, warm_up)
        if not is_exploring_actors(outcome.infos):
            self.health.see_step(outcome.infos, progress.steps, warm_up, progress.epsilon, progress.call.end, self.env)
        for guide in self.player.guides:
            guide.log(progress.call.logger, transition, self.pacer.exploration_progress(self.config, progress.steps))

    def advance(self) -> None:
        """Count a step of all envs, move the target network if that is due, and lower ε."""
        progress, config = self.progress, self.config
        progress.vector_steps += 1
        if progress.vector_steps % (config.target_update_interval // self.n_envs or 1) == 0:
            self.learner.sync_target()
        progress.epsilon = self.pacer.epsilon(config, progress.steps)
        progress.call.logger.record("rollout/exploration_rate", progress.epsilon)

    def restart_episodes(self) -> None:
        """Note that the envs were reset in mid-episode."""
        self.realigner.clear()
        self.replay.end_episodes()
        self.player.restart()

    @property
    def warm_up(self) -> int:
        return self.progress.warm_up(self.config.learning_starts)

    # Updates

    def train(self, count: int, batch_size: int, set_rate: Callable[[Any], None]) -> None:
        """Take `count` updates. `set_rate` gives the optimiser its learning rate, once earlier updates have ended."""
        progress = self.progress
        if progress.steps < self.pacer.paused_until and not progress.call.is_offline:
            return
        self.replay.prepare(1 - progress.call.remaining)
        self.learner.train(self.replay, count, batch_size, progress.updates, set_rate)
        progress.updates += count
        progress.call.logger.record("train/n_updates", progress.updates, exclude="tensorboard")
        self.tell_backend()
        if progress.steps >= self.budget.final_step and not progress.call.is_offline:
            self.wait()

    def require_trainable(self, policy: object) -> None:
        """Refuse to train a model that was loaded without some of its code, or whose `policy` is no longer ours."""
        if self.withheld:
            raise ValueError("\n".join(dict.fromkeys(each.message for each in self.withheld.values())))
        if policy is not self.policy:
            raise ValueError(
                "model.policy was replaced, and training would go on with the old one. Copy the weights instead, with "
                'model.set_parameters({"policy": other.state_dict()}, exact_match=False).'
            )

    def require_fit_envs(self) -> None:
        check_with_envs(self.config, self.n_envs)
        build.check_turns(self.config, self.env)

    def wait(self) -> None:
        """Return once no update is touching the weights."""
        self.learner.wait()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enclose a call of `learn` or `learn_offline`: start the learner's threads, and clean up at its end."""
        with self.learner.running(), self.until_learn_ends:
            yield

    @property
    def until_learn_ends(self) -> ExitStack:
        """Takes what must be undone at the end of the present call, even after an error."""
        return self.progress.call.cleanup

    @property
    def backend(self) -> str:
        return self.learner.choose_backend()

    def tell_backend(self) -> None:
        """Tell the log which backend the Learner last chose, if that is news."""
        if (reason := self.learner.why_torch) != self._reason_told:
            self._reason_told = reason
            news = "Using the native backend" if reason is None else f"Using the torch backend, as {reason}"
            self.progress.call.logger.log(news)
            if reason is not None and self.config.backend == "native":
                warnings.warn(f"{news}.", stacklevel=2)

    def _log_means(self, means: dict[str, float]) -> None:
        self.health.values.see(means["train/mean_max_q"], self.progress.position, self.largest_return)
        for key, value in means.items():
            self.progress.call.logger.record(key, value)

    def record_for_log(self) -> None:
        """Hand the logger all that the parts have to say."""
        logger = self.progress.call.logger
        self.learner.log_metrics()
        for phase, seconds in self.clock.seconds.items():
            logger.record(f"time/{phase}_seconds", seconds)
        if self._play is not None:
            self._play.source.log(logger)

    def refuse_if_diverged(self, policy: DQNPolicy) -> None:
        """Check the model's `policy`, which the user may have replaced, before it is saved."""
        self.learner.log_metrics()
        require_finite_weights(policy)

    def largest_return(self) -> float:
        return largest_return(self.replay_buffer, self.config, self.normalizer, self.progress.position)

    def ready_to_predict(self, observation: object) -> tuple[Predictor, Observation]:
        """Wait for the updates. Return the Predictor for a user's observation, and that as the network takes it."""
        converted = self.record.as_the_model_takes(observation)
        is_normalized = bool(self.normalizer or self.record.normalization)
        check_observation(converted, self.policy.observation_space, is_normalized, self.progress.obs)
        self.wait()
        return predictor_for(converted, self.predictor), converted

    def provenance_for(self, table: Table) -> Provenance:
        """Return how the model reads tables. One that was made for an env reads this one as it is."""
        return self.provenance or Provenance.for_spaces(table, self.policy.observation_space, self.actions.space)

    # What may change between steps

    def check(self, config: Config, changed: str) -> None:
        """Refuse a Config, with another value of the option `changed`, that these parts could not follow."""
        if changed == "train_freq":
            check_with_envs(config, self.n_envs)
        if changed in _OF_THE_UPDATE:
            check_with_space(config, self.policy.observation_space)
            self.learner.check(config, self.masks.apply)

    def configure(self, config: Config, assigned: Collection[str] = ()) -> None:
        """Follow another Config. What is derived from an `assigned` option is made anew, even from the same value."""
        changed = {name for name, value in vars(config).items() if value != getattr(self.config, name)}
        changed.update(assigned)
        self.config = config
        self.schedules.derive(config, changed)
        if not (changed and changed <= _OF_THE_SCHEDULES):  # which callbacks may assign at every step
            self.learner.configure(config)
            self.replay = self._replay_of(self.replay_buffer)

    def use(self, env: VecEnv | None, buffer: ReplayBuffer) -> None:
        self.env = env
        self.normalizer = None if env is None else unwrap_vec_normalize(env)
        self.replay_buffer = buffer
        self.replay = self._replay_of(buffer)

    def seed(self, seed: int) -> None:
        """Seed the generators of training. They are its own, so that evaluating on the way does not change it."""
        exploration_rng, replay_rng, self.learner.rng = np.random.default_rng(seed).spawn(3)
        self.player.seed(exploration_rng)
        if isinstance(self.replay_buffer, CompressedReplayBuffer):
            self.replay_buffer.rng = replay_rng

    @property
    def has_data(self) -> bool:
        return self.replay.has_data

    @property
    def play(self) -> Play:
        return self._play or self.play_on(cast(VecEnv, self.env))

    def play_on(self, env: VecEnv) -> Play:
        """Take the next steps in this env, which has been reset."""
        if self._play is None or self._play.source.env is not env:
            is_reported = self.own_loop is not None and self.own_loop.source.env is env
            if is_reported:
                source: Source = self.own_loop.source  # type: ignore[union-attr]
            else:
                source = self.crew.source(self, VecEnvSource(env, self.actions, self.masks))
            self._play = Play(source, self.player, self.actions, self.progress)
            is_local = type(source) is VecEnvSource and source.amend is None and is_stock_dummy(env)
            takes_indices = self.actions.flat is self.actions.space and not self.actions.first
            needs_more = self.masks.apply or self.player.guides or self.player.steers
            self._is_plain_play = (
                is_local and is_row_of_floats(env.observation_space) and takes_indices and not needs_more
            )
            if self.masks.apply:
                self.replay.require_masks()
        return self._play

    @property
    def has_plain_steps(self) -> bool:
        """Whether the next steps need only the kernels, epsilon and the replay, unless something happens in them."""
        progress = self.progress
        if not self._is_plain_play or self.learner.why_torch or type(self.replay_buffer) is not CompressedReplayBuffer:
            return False
        is_waiting = self.pacer.rewards_seen < self.config.wait_for_rewards
        return not (is_waiting or self.health.is_warming_up(progress.steps, self.warm_up, progress.epsilon))

    def disconnect(self) -> None:
        """Look at the env afresh before the next step."""
        self._play = None

    def expect_masks(self) -> None:
        """Note that masks will come beside the observations, though no env offers them."""
        if self.masks.source is None:
            self.masks.expect("method")
            self.replay.require_masks()

    def _replay_of(self, buffer: ReplayBuffer) -> Replay:
        return make_replay(buffer, self.config, self.actions, self.normalizer)

    # State

    def state_dict(self) -> StateDict:
        """Return the parts' states for a snapshot."""
        self.wait()
        return {name: getattr(self, name).state_dict() for name in IN_SNAPSHOTS}

    def load_state_dict(self, state: StateDict) -> None:
        for name in IN_SNAPSHOTS:
            getattr(self, name).load_state_dict(state[name])

    def saved_state(self) -> StateDict:
        """Return the parts' states for a zip, as the constructor takes them."""
        table = self.provenance and self.provenance.state_dict()
        guides = {"guides": self.player.state_dict()["guides"]}
        return {name: getattr(self, name).state_dict() for name in IN_ZIPS} | {"player": guides, "table": table}
