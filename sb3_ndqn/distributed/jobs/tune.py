"""One Optuna study whose trials are jobs. Only the driver draws samples, so no two workers get the same."""

import json
import math
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import optuna
from optuna.trial import FrozenTrial, TrialState

from sb3_ndqn.config.yaml_text import dump_yaml
from sb3_ndqn.distributed.jobs.jobs import Job
from sb3_ndqn.distributed.jobs.runner import Runner
from sb3_ndqn.distributed.jobs.space import Space
from sb3_ndqn.distributed.jobs.zoo_arguments import ZooArguments
from sb3_ndqn.report.runs import read_evaluations
from sb3_ndqn.zoo import search_space
from sb3_ndqn.zoo.entry import Entry, clean, refuse_replaced_decay
from sb3_ndqn.zoo.overlay import overlay_trial
from sb3_ndqn.zoo.trials import short_warm_up

_FRESH_SEEDS = 10**6  # above any trial's
_TRIALS_BEFORE_PRUNING = 5
_OUT_OF_REACH = 1e30


class Setup(NamedTuple):
    """All the settings that decide what a trial's value means."""

    env: str
    zoo: ZooArguments
    space: Space | None
    seeds: int
    first_seed: int
    target: float | None  # if set, the value is the seconds until it is reached
    evaluations: int
    episodes: int


class Search:
    """Opens or creates the study in a folder, once its space and its entry have been checked."""

    def __init__(self, root: Path, setup: Setup, prunes: bool) -> None:
        self._root = root
        self._setup = setup
        self._pinned = setup.zoo.pinned()
        self.base = self._as_trial(setup.zoo.entry("ndqn", setup.env, for_trials=True), {})
        dump_yaml(self.base)  # which refuses what no trial could be given
        if setup.space is not None:
            setup.space.check(self._entry_with, self._pinned)
            refuse_replaced_decay(self.base, setup.space.settings)
        self._lock = threading.Lock()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        storage = f"sqlite:///{str(root / 'study.db').replace('%', '%25').replace('?', '%3F')}"
        direction: Any = "maximize" if setup.target is None else "minimize"
        self.study = optuna.create_study(storage=storage, study_name="ndqn", direction=direction, load_if_exists=True)
        seed = setup.first_seed * 100_003 % 2**31 + len(self.study.trials)  # or it would draw its first samples again
        self.study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        # Scores in the first third of a run say little about its end.
        median = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, n_warmup_steps=setup.evaluations // 3 + 1)
        self.study.pruner = median if prunes else optuna.pruners.NopPruner()
        self._require_same_setup()

    def run(self, runner: Runner, total: int, at_once: int) -> None:
        """Finish the trials that were running, and add new ones until the study has `total`."""
        begun = [trial for trial in self.study.trials if trial.state != TrialState.WAITING]
        wanted = [trial for trial in begun if trial.state == TrialState.RUNNING] + [None] * (total - len(begun))
        runner.map_on_threads(partial(self._go_on, runner), wanted, at_once)

    def winner(self) -> FrozenTrial:
        if not self.study.get_trials(states=[TrialState.COMPLETE]):
            reason = self.study.trials[-1].user_attrs.get("error")
            raise ValueError(f"No trial finished. The last failed with: {reason}")
        if math.isinf(self.study.best_value):
            raise ValueError(f"No trial reached {self._setup.target:g}. Lower --target, or raise the steps with -- -n.")
        return self.study.best_trial

    def fresh_jobs(self, name: str, entry: Entry, seeds: int) -> list[Job]:
        return self._jobs(self._root / "confirm" / name, entry, _FRESH_SEEDS + self._setup.first_seed, seeds)

    def value(self, job: Job) -> float:
        result: Any = job.result()
        if self._setup.target is None:
            return result["mean"]
        return result["seconds"] if result["solved"] else math.inf

    def _go_on(self, runner: Runner, begun: FrozenTrial | None) -> None:
        if runner.stopping.is_set():
            return
        with self._lock:
            trial = self.study.ask() if begun is None else optuna.Trial(self.study, begun._trial_id)
            try:
                entry = self._entry_with(self._draw(trial))
                trial.set_user_attr("entry", dump_yaml({self._setup.env: entry}))
            except (ValueError, TypeError) as error:  # left running, it would stop each later command too
                return self._fail(trial, str(error))
        first_seed = self._setup.first_seed + trial.number * self._setup.seeds
        jobs = self._jobs(self._root / "trials" / str(trial.number), entry, first_seed, self._setup.seeds)
        trial.set_user_attr("seeds", [job.seed for job in jobs])
        is_hopeless = self._watch(trial, jobs[0], self._period(entry))
        notes = dict(runner.run(jobs, is_hopeless))  # by the ways in which jobs ended
        if runner.stopping.is_set():
            return  # it stays RUNNING, for the next command to finish
        if "blocked" in notes:
            raise OSError(f"Trial {trial.number} could not run. Mend this, and try again: {notes['blocked']}")
        if "failed" in notes:
            self._fail(trial, notes["failed"])
        elif "stopped" in notes:
            self.study.tell(trial, state=TrialState.PRUNED)
        else:
            is_hopeless()  # which reports the evaluations that it has not yet seen
            self.study.tell(trial, fmean(map(self.value, jobs)))

    def _watch(self, trial: optuna.Trial, job: Job, period: int) -> Callable[[], bool]:
        """Return a function that reports the new evaluations of the job, and says whether to prune its trial."""
        target = self._setup.target
        verdicts = dict.fromkeys(self.study.get_trials(deepcopy=False)[trial.number].intermediate_values, False)
        scores: dict[int, float] = {}

        def is_hopeless() -> bool:
            with self._lock:
                scores.update({round(step / period): score for step, score in read_evaluations(job.folder).items()})
                for number in sorted(scores.keys() - verdicts.keys()):
                    trial.report(scores[number] if target is None else -scores[number], number)
                    verdicts[number] = number < self._setup.evaluations and trial.should_prune()
                return any(verdicts.values()) and (target is None or max(scores.values()) < target)

        return is_hopeless

    def _draw(self, trial: optuna.Trial) -> Entry:
        if self._setup.space is not None:
            return self._setup.space.sample(trial, self._pinned)
        return search_space.sample(trial, 0, self.base.get("n_envs", 1), {"entry": self.base, "pinned": self._pinned})

    def _entry_with(self, drawn: Entry) -> Entry:
        return self._as_trial(clean(overlay_trial(self.base, drawn)), drawn)

    def _fail(self, trial: optuna.Trial, reason: str) -> None:
        trial.set_user_attr("error", reason)
        self.study.tell(trial, state=TrialState.FAIL)

    def _as_trial(self, entry: Entry, drawn: Entry) -> Entry:
        entry = entry | short_warm_up(entry, self._pinned | drawn)
        entry = {key: value for key, value in entry.items() if key not in ("stop_when_solved", "stop_at_mean")}
        if self._setup.target is None:
            return entry
        return entry | {"stop_when_solved": {"score": self._setup.target, "every": self._period(entry)}}

    def _period(self, entry: Entry) -> int:
        return max(int(entry["n_timesteps"]) // self._setup.evaluations, 1)

    def _jobs(self, root: Path, entry: Entry, first_seed: int, count: int) -> list[Job]:
        setup = self._setup
        # The stop rule evaluates, as the Zoo would judge each Atari trial at its own epsilon.
        entry = {"stop_when_solved": {"score": _OUT_OF_REACH, "every": self._period(entry)}} | entry
        words = (*setup.zoo.without_settings()._replace(steps=-1).words(), "--eval-freq", "-1")  # the entry has the -n
        file = (".yml", dump_yaml({setup.env: entry}).encode())
        return [Job(root, "ndqn", setup.env, first_seed + index, words, file, setup.episodes) for index in range(count)]

    def _require_same_setup(self) -> None:
        setup = self._setup
        record = setup._asdict() | {"entry": self.base, "pinned": self._pinned}
        record |= {"zoo": setup.zoo.without_settings().words(), "space": setup.space and setup.space.settings}
        record = json.loads(json.dumps(record, default=repr))
        saved = self.study.user_attrs.get("setup", record)
        changed = [key for key in record if saved.get(key) != record[key]]
        if changed and self.study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED]):
            raise ValueError(
                f"The study in {self._root} differs in {', '.join(changed)}, so its trials would not compare. "
                "Repeat its command, with the same files and version of sb3-ndqn, or choose another folder with -f."
            )
        self.study.set_user_attr("setup", record)
