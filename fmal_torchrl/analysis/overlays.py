"""Attention maps laid over frames, as figures and as clips."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from PIL import Image
from tensordict.nn import TensorDictModuleBase
from torch.nn import functional
from torchrl.envs import ExplorationType, set_exploration_type

from fmal_torchrl.analysis.style import drawing
from fmal_torchrl.core.files import replacing
from fmal_torchrl.core.frames import on_cpu
from fmal_torchrl.core.seeding import private_random_stream
from fmal_torchrl.envs.games import Games
from fmal_torchrl.envs.tasks import Task
from fmal_torchrl.memory.experts import RoutedActor
from fmal_torchrl.memory.recording import annotate
from fmal_torchrl.results.metrics import Array

_COLOURS = matplotlib.colormaps["RdBu_r"]
_LEAST_SIZE = 64
_CLIP_ZOOM = 3
_CLIP_FRAME_MILLISECONDS = 70


def shown(pixels: Array) -> Array:
    """Any frames ``[B, C, H, W]`` as colour pictures ``[B, H', W', 3]``: small ones enlarged, dark ones brightened."""
    if pixels.shape[1] != 3:  # A stack's newest frame is its last.
        pixels = pixels[:, -3:] if pixels.shape[1] % 3 == 0 else pixels[:, -1:].repeat(3, 1)
    zoom, gain = max(1, _LEAST_SIZE // max(pixels.shape[2:])), max(1, 127 // max(int(pixels.max()), 1))
    return (gain * pixels).repeat(zoom, 2).repeat(zoom, 3).transpose(0, 2, 3, 1)


def overlay(pictures: Array, maps: Array) -> Array:
    """The pictures in grey, red where a map raises the action's logit and blue where it lowers it."""
    scaled = maps / np.abs(maps).max((1, 2), keepdims=True).clip(1e-30)
    smooth = functional.interpolate(torch.from_numpy(scaled)[:, None], pictures.shape[1:3], mode="bilinear")[
        :, 0
    ].numpy()
    opacity = 0.9 * np.abs(smooth)[..., None]
    colour = 255 * _COLOURS(0.5 + 0.4 * smooth)[..., :3]
    return (opacity * colour + (1 - opacity) * pictures.mean(3, keepdims=True)).astype(np.uint8)


def save_attention_figure(task: str, pixels: Array, maps: Mapping[str, Array], path: Path) -> None:
    """A row for each state, with its frame and then each of ``maps``."""
    pictures = shown(pixels)
    columns = {"frame": pictures} | {name: overlay(pictures, each) for name, each in maps.items()}
    gap, size = 2, pictures.shape[2]
    padded = np.pad(np.stack(list(columns.values())), [(0, 0), (0, 0), (0, gap), (0, gap), (0, 0)], constant_values=255)
    sheet = np.concatenate([np.concatenate(column) for column in padded], axis=1)
    with drawing(path, 1.2 + 1.25 * len(columns), 0.9 + 1.25 * len(pixels)) as figure:
        panel = figure.subplots()
        panel.imshow(sheet, interpolation="nearest")
        panel.set_xticks(size / 2 + (size + gap) * np.arange(len(columns)), list(columns), fontsize=7)
        panel.set_yticks([])
        panel.tick_params(length=0, labeltop=True, labelbottom=False)
        panel.spines[:].set_visible(False)
        figure.suptitle(f"{task}: attention on the same states")
        key = ScalarMappable(Normalize(-1.25, 1.25), _COLOURS)
        bar = figure.colorbar(key, ax=panel, shrink=0.7, ticks=[-1, 0, 1], label="share of the map's largest value")
        bar.ax.set_ylim(-1, 1)


def save_clip(policy: TensorDictModuleBase, games: Games, task: Task, steps: int, greedy: bool, path: Path) -> None:
    """A GIF of the policy's first ``steps`` steps, beside its attention for each action that it takes."""
    exploration = ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM
    env = games.make(task, ("clip", task.name), 1)
    with closing(env), private_random_stream(games.seed), set_exploration_type(exploration), torch.no_grad():
        played = on_cpu(env.rollout(steps, policy, break_when_any_done=False)[0].select("pixels", "action"))
    with_maps = partial(annotate, layer=None)
    played = policy.by_expert(played, with_maps) if isinstance(policy, RoutedActor) else with_maps(policy, played)
    pictures, maps = shown(played["pixels"].numpy()), played["attention_map"].numpy()
    pairs = np.concatenate([pictures, overlay(pictures, maps)], axis=2)
    size = (_CLIP_ZOOM * pairs.shape[2], _CLIP_ZOOM * pairs.shape[1])
    first, *rest = (
        Image.fromarray(pair).quantize(method=Image.Quantize.FASTOCTREE).resize(size, Image.Resampling.NEAREST)
        for pair in pairs
    )
    with replacing(path) as scratch:
        first.save(
            scratch, "GIF", save_all=True, append_images=rest, duration=_CLIP_FRAME_MILLISECONDS, loop=0, optimize=False
        )
