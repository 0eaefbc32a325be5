"""Which options are the user's, and which were chosen for them. Each choice turns a Config into another."""

from collections.abc import Collection, Iterable

from gymnasium import spaces

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.config.options import DEFAULT, DEFAULTS, FIXED_OPTIONS, OPTIONS, Config
from sb3_ndqn.run import auto
from sb3_ndqn.run.build import Site
from sb3_ndqn.run.gauge import Findings
from sb3_ndqn.run.problem import Problem

# While the choice on the right stands, the user's setting on the left would have no effect.
_HIDDEN_BY = {
    "exploration_fraction": "epsilon",
    "exploration_initial_eps": "epsilon",
    "exploration_final_eps": "epsilon",
    "huber_delta": "loss",
}


class Choices:
    """Sets the options that the user has left open. Under a named policy, that is only offline and in self-play."""

    def __init__(self, is_auto: bool, given: Iterable[str]) -> None:
        self.is_auto = is_auto
        self.given = OPTIONS.keys() & given
        self.chosen: Settings = {}
        self.head_start = [False, False]  # whether the model had learnt before its step 0, and whether it had data
        self._planned: tuple[spaces.Space, auto.Outlook] | None = None

    def for_new_model(self, config: Config, site: Site) -> Config:
        """Choose what is fixed once the model is built."""
        if not self.is_auto:
            return config
        problem = Problem.of(site.observation_space, site.action_space, site.env)
        return self.adopt(config, auto.for_problem(problem, self.given_in(config)))

    def for_run(self, config: Config, space: spaces.Space, outlook: auto.Outlook) -> Config:
        """Choose what depends on the budget.

        A run that begins at step 0 notes whether it had trained weights or data. Later calls reuse that note.
        """
        if not self.is_auto:
            needed = auto.OFFLINE if outlook.is_offline else auto.SELF_PLAY if outlook.is_self_play else {}
            return self._replace(config, auto.not_given(needed, self.given_in(config)))
        self._planned = None if outlook.is_offline else (space, outlook)
        if not outlook.is_offline and outlook.start == 0:
            self.head_start = [outlook.is_pretrained, outlook.has_data]
        config = self._choose(config, space, outlook)
        if outlook.start == 0:
            print(auto.in_words({"policy": auto.policy_for(space)} | self.chosen))
        return config

    def for_resumed_run(self, config: Config, head_start: list[bool] | None) -> Config:
        """Choose again, if the run's first start had data or training that this start has skipped."""
        if head_start is None or head_start == self.head_start:
            return config
        self.head_start = head_start
        return config if self._planned is None else self._choose(config, *self._planned)

    @property
    def follows_findings(self) -> bool:
        """Whether "auto" has planned the present run, and so may plan it again."""
        return self._planned is not None

    def for_findings(self, config: Config, findings: Findings) -> Config:
        """Choose again, with what the run has shown so far. No choice is added or dropped in mid-run."""
        if self._planned is None:
            return config
        space, outlook = self._planned
        fresh = self._fresh(config, space, outlook._replace(findings=findings))
        revised = {name: value for name, value in fresh.items() if name in self.chosen}
        self.chosen = self.chosen | revised
        return config.changed(**revised)

    def adopt(self, config: Config, chosen: Settings) -> Config:
        """Take up these choices. Earlier ones stay, unless the user has taken charge of their group."""
        everything = self.chosen | chosen
        if not self.is_auto:  # a named policy's offline choices end with their run
            everything = {name: value for name, value in everything.items() if name not in auto.OFFLINE}
        return self._replace(config, auto.not_given(everything, self.given_in(config).keys() - FIXED_OPTIONS))

    def leave_to_user(self, config: Config, names: Collection[str]) -> Config:
        """Note that the user has set these options, and take back any choice that would hide them."""
        hiding = (self.chosen.keys() - names) & {_HIDDEN_BY.get(name) for name in names}
        self.chosen = {name: value for name, value in self.chosen.items() if name not in {*names, *hiding}}
        self.given |= set(names)
        return config.changed(**{name: DEFAULTS[name] for name in hiding}) if hiding else config

    def state_dict(self) -> StateDict:
        given = sorted(self.given)
        return {"is_auto": self.is_auto, "given": given, "chosen": self.chosen, "head_start": self.head_start}

    def load_state_dict(self, state: StateDict) -> None:
        self.is_auto = state["is_auto"]
        self.given = OPTIONS.keys() & state["given"]
        self.chosen = state["chosen"]
        self.head_start = state["head_start"]

    def _choose(self, config: Config, space: spaces.Space, outlook: auto.Outlook) -> Config:
        return self.adopt(config, self._fresh(config, space, outlook))

    def _fresh(self, config: Config, space: spaces.Space, outlook: auto.Outlook) -> Settings:
        is_pretrained, has_data = self.head_start
        torso = config.torso and config.torso["kind"]
        outlook = outlook._replace(is_pretrained=is_pretrained, has_data=has_data, torso=torso)
        return auto.for_run(space, outlook, self.given_in(config))

    def _replace(self, config: Config, chosen: Settings) -> Config:
        undone = {name: DEFAULTS[name] for name in self.chosen.keys() - chosen.keys() - self.given}
        config = config.changed(**chosen | undone)
        self.chosen = chosen
        return config

    def given_in(self, config: Config) -> Settings:
        """Return the user's own settings: those passed or assigned, and any that differ from what was left there."""
        left = DEFAULT.changed(**self.chosen)
        self.given |= {name for name in OPTIONS.keys() - self.given if getattr(config, name) != getattr(left, name)}
        return {name: getattr(config, name) for name in self.given}
