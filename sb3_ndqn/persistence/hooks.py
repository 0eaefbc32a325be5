"""What a run tells its callbacks beyond SB3's events, and how it finds those that listen."""

from collections.abc import Iterator

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv


class RunHooks(BaseCallback):
    """A callback that works with NDQN's run alone. A driver calls each hook on all of `hooks_in(callback)`."""

    serves_offline = False  # whether `learn_offline` takes it, and calls `on_rollout_start` between groups of updates

    @property
    def has_earlier_run(self) -> bool:
        """Whether initialising this callback will restore a run."""
        return False

    def init_callback(self, model: BaseAlgorithm) -> None:
        name = type(self).__name__
        if not hasattr(model, "training_run"):
            raise TypeError(f"{name} works with NDQN, not with {type(model).__name__}.")
        if self.parent is not None:
            raise ValueError(f"Give {name} to `learn` itself. Inside an event callback it would never run on time.")
        super().init_callback(model)

    def on_run_planned(self, callbacks: list[BaseCallback], env: VecEnv | None) -> None:
        """See the run's callbacks before any is initialised, and its env before the reset. Offline there is no env."""

    def on_run_resumed(self) -> None:
        """Get ready for a rollout that a snapshot left under way, and that therefore has no `on_rollout_start`."""

    def on_episodes_restarted(self) -> None:
        """Forget the running episodes, which were cut off without an end."""

    def _on_step(self) -> bool:
        return True


def callbacks_in(given: object) -> list[BaseCallback]:
    """List the callbacks in what `learn` is given, each before those that are nested in it."""
    return list(_walk(given))


def hooks_in(given: object) -> list[RunHooks]:
    """List the callbacks that have the hooks."""
    return [callback for callback in _walk(given) if isinstance(callback, RunHooks)]


def announce_run(given: object, env: VecEnv | None) -> None:
    """Call `on_run_planned` on the callbacks in what `learn` is given."""
    for hooks in hooks_in(given):
        hooks.on_run_planned(callbacks_in(given), env)


def _walk(given: object) -> Iterator[BaseCallback]:
    if isinstance(given, list | tuple):
        for item in given:
            yield from _walk(item)
    elif isinstance(given, BaseCallback):
        yield given
        yield from _walk([getattr(given, name, None) for name in ("callbacks", "callback", "callback_on_new_best")])
