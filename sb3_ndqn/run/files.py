"""Giving a Run weights and data from elsewhere."""

from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.config.values import Flag, check
from sb3_ndqn.encoding.gate import Gate
from sb3_ndqn.envs.games.amendments import passes_turns
from sb3_ndqn.logged.adding import add_log
from sb3_ndqn.logged.formats import LogSource
from sb3_ndqn.logged.tables.table import Table, TableLog
from sb3_ndqn.networks.torch_private import player_of
from sb3_ndqn.persistence import replay_file
from sb3_ndqn.persistence.atomic import PathOrFile, open_to_read
from sb3_ndqn.persistence.model_file import ModelFile
from sb3_ndqn.persistence.parameters import check_parameters
from sb3_ndqn.persistence.weights_file import read_weights, weights_layout, write_weights
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.run import build
from sb3_ndqn.run.own_loop import keep_resumed_run, undisturbed
from sb3_ndqn.run.run import Run


def add_data(run: Run, source: LogSource, demonstrations: bool) -> None:
    if demonstrations and run.config.recurrent:
        raise ValueError("recurrent takes no demonstrations. Add them as plain data, and set conservative.")
    if passes_turns(run.env):
        raise ValueError("A log cannot say whose turn follows each move. Add it to a model on a SelfPlayEnv instead.")
    if run.normalizer is None:
        run.record.require_no_normalization("add_data")
    demonstrations = check(Flag, "demonstrations", demonstrations)
    log = (
        TableLog(source, run.provenance_for(source).coding, run.actions.first) if isinstance(source, Table) else source
    )
    with undisturbed(run):
        run.progress.logged_rows += add_log(log, run.replay, run.player.guides, run.record.layout, demonstrations)
    if isinstance(source, Table):
        run.table, run.provenance = source, run.provenance_for(source)
        run.provenance.note_learning(source)


def checked_parameters(
    run: Run, source: Any, exact_match: bool, device: th.device | str, names: list[str]
) -> tuple[StateDict, str | None]:
    """Return the parameters in a zip or a dict if they fit, and where the masks that they trained with came from."""
    keep_resumed_run(run, "set_parameters")
    parameters, mask_source = source, None
    if not isinstance(source, dict):
        with open_to_read(source, ".zip") as file:
            saved = ModelFile(file, Gate(source, trust=False), device)
        saved.require_known(names)
        parameters, mask_source = saved.parameters, saved.mask_source()
    aliases = {"q_net": run.policy.q_net, "q_net_target": run.policy.q_net_target}
    check_parameters(parameters, dict(run.policy.named_modules(prefix="policy")) | aliases, exact_match)
    run.wait()
    return parameters, mask_source


def note_new_weights(run: Run, mask_source: str | None) -> None:
    run.masks.expect(mask_source)
    run.metrics.clear()


def save_weights(run: Run, policy: DQNPolicy, path: str | Path) -> None:
    run.refuse_if_diverged(policy)
    write_weights(path, player_of(policy), _layout(run), run.masks.source)


def load_weights(run: Run, policy: DQNPolicy, path: str | Path) -> None:
    keep_resumed_run(run, "load_weights")
    run.wait()
    networks = [policy.q_net, policy.q_net_target, player_of(policy)]
    note_new_weights(run, read_weights(path, networks, _layout(run)))


def read_replay(run: Run, site: build.Site, path: PathOrFile, truncate: bool, trust: bool) -> Any:
    """Return a new buffer with the file's content, as a bad file must leave the present one whole."""
    keep_resumed_run(run, "load_replay_buffer")
    if issubclass(run.config.replay_buffer_class or CompressedReplayBuffer, CompressedReplayBuffer):
        buffer: Any = build.make_buffer(run.config, site, run.actions, run.masks, run.player.guides)
        replay_file.read_replay(path, buffer, trust)
        if truncate:
            buffer.end_episodes()
    else:
        buffer = replay_file.read_foreign_replay(path, run.env, truncate, trust)
    buffer.device = site.device
    return buffer


def _layout(run: Run) -> StateDict:
    return weights_layout(vars(run.config), run.policy.observation_space, run.actions.space)
