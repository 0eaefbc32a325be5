"""Playing a model step by step, with what it saw and thought."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sb3_ndqn.aliases import Info
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.use.scoring import GreedyPolicy

_MIN_HEIGHT, _PANEL_WIDTH, _ROW, _MAX_ROWS = 400, 240, 18, 18
_BACKGROUND, _TEXT, _BAR, _CHOSEN = "#16181d", "#e8e8e8", "#5b7fa6", "#f2b134"


class Moment(NamedTuple):
    """A step, before its action is taken."""

    frame: np.ndarray
    ram: np.ndarray | None
    q_values: np.ndarray
    action: int | list[int]  # counted from 0
    reward: float  # that the action earns, as the model's wrappers give it
    episode: int
    game: Info | None  # Monitor's record, if the action ends a game


def moments(model: NDQN, env: Any, policy: GreedyPolicy, episodes: int) -> Iterator[Moment]:
    """Play whole games, and yield each step. `env` holds one env of this process, which renders to an array."""
    member, obs, episode = env.unwrapped.envs[0], env.reset(), 0
    starts = np.ones(1, bool)
    known = model.training_run.actions
    while episode < episodes:
        if "rgb_array" not in member.metadata.get("render_modes", ()):
            raise ValueError(f"{member.spec.id} cannot draw itself as an array. Use `ndqn eval` to score it.")
        frame = np.array(member.render())
        ram = member.unwrapped.ale.getRAM().copy() if hasattr(member.unwrapped, "ale") else None
        q_values, actions = model.q_values(obs, policy.state, starts)[0], policy.act(obs, starts)
        obs, rewards, starts, (info,) = env.step(actions)
        action = known.outputs_of(known.to_index(known.encode(actions)))[0].squeeze().tolist()
        yield Moment(frame, ram, q_values, action, float(rewards[0]), episode, info.get("episode"))
        episode += "episode" in info


class Painter:
    """Draws the frame, and beside it the value and each action's advantage."""

    def __init__(self, names: list[str], overlay: bool) -> None:
        self._names, self._overlay = names, overlay
        self._font = ImageFont.load_default(13)
        self._scale = 1e-9  # the advantage that fills a bar. It shrinks slowly, so that bars can be compared.

    def __call__(self, moment: Moment) -> Image.Image:
        frame = Image.fromarray(moment.frame).convert("RGB")
        if not self._overlay:
            return frame
        zoom = -(-_MIN_HEIGHT // frame.height)
        frame = frame.resize((frame.width * zoom, frame.height * zoom), Image.Resampling.NEAREST)
        picture = Image.new("RGB", (frame.width + _PANEL_WIDTH, frame.height), _BACKGROUND)
        picture.paste(frame)
        self._draw_panel(ImageDraw.Draw(picture), frame.width + 10, moment)
        return picture

    def _draw_panel(self, draw: ImageDraw.ImageDraw, left: int, moment: Moment) -> None:
        value = float(moment.q_values.mean())
        advantages = moment.q_values - value
        self._scale = max(0.99 * self._scale, float(np.abs(advantages).max()), 1e-9)
        draw.text((left, 10), f"value {value:+.3f}", _TEXT, self._font)
        draw.text((left, 38), "advantages", _TEXT, self._font)
        chosen = np.isin(np.arange(len(advantages)), moment.action)
        ranks = np.where(chosen, np.inf, advantages)
        for row, action in enumerate(sorted(np.argsort(-ranks)[:_MAX_ROWS])):
            top, axis, is_chosen = 60 + row * _ROW, left + 135, chosen[action]
            end = axis + 32 * float(advantages[action]) / self._scale
            draw.text((left, top), self._names[action][:13], _CHOSEN if is_chosen else _TEXT, self._font)
            draw.rectangle((min(axis, end), top + 3, max(axis, end), top + 13), _CHOSEN if is_chosen else _BAR)
            draw.text((left + 222, top), f"{advantages[action]:+.3f}", _TEXT, self._font, anchor="ra")
