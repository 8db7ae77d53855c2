"""Attention maps laid over frames, as figures and as clips."""

from collections.abc import Mapping
from contextlib import closing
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

from fmal_torchrl.analysis.metrics import Array
from fmal_torchrl.analysis.style import drawing
from fmal_torchrl.envs.games import Task
from fmal_torchrl.files import replacing
from fmal_torchrl.frames import on_cpu
from fmal_torchrl.memory.recording import annotate
from fmal_torchrl.seeding import private_random_stream
from fmal_torchrl.training.games import Games

_COLOURS = matplotlib.colormaps["RdBu_r"]
_CLIP_ZOOM = 3
_CLIP_FRAME_MILLISECONDS = 70


def overlay(pixels: Array, maps: Array) -> Array:
    """Grey frames ``[B, H, W, 3]``, red where a map raises the action's logit and blue where it lowers it."""
    scaled = maps / np.abs(maps).max((1, 2), keepdims=True).clip(1e-30)
    smooth = functional.interpolate(torch.from_numpy(scaled)[:, None], pixels.shape[2:], mode="bilinear")[:, 0].numpy()
    opacity = 0.9 * np.abs(smooth)[..., None]
    colour = 255 * _COLOURS(0.5 + 0.4 * smooth)[..., :3]
    return (opacity * colour + (1 - opacity) * pixels.mean(1)[..., None]).astype(np.uint8)


def save_attention_figure(task: str, pixels: Array, maps: Mapping[str, Array], path: Path) -> None:
    """A row for each state, with its frame and then each of ``maps``."""
    columns = {"frame": pixels.transpose(0, 2, 3, 1)} | {name: overlay(pixels, each) for name, each in maps.items()}
    gap, size = 2, pixels.shape[-1]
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
    env = games.make(task, ("clip", task.game), 1)
    with closing(env), private_random_stream(games.seed), set_exploration_type(exploration), torch.no_grad():
        played = on_cpu(env.rollout(steps, policy, break_when_any_done=False)[0].select("pixels", "action"))
    pixels, maps = played["pixels"].numpy(), annotate(policy, played, None)["attention_map"].numpy()
    pairs = np.concatenate([pixels.transpose(0, 2, 3, 1), overlay(pixels, maps)], axis=2)
    size = (_CLIP_ZOOM * pairs.shape[2], _CLIP_ZOOM * pairs.shape[1])
    first, *rest = (
        Image.fromarray(pair).quantize(method=Image.Quantize.FASTOCTREE).resize(size, Image.Resampling.NEAREST)
        for pair in pairs
    )
    with replacing(path) as scratch:
        first.save(
            scratch, "GIF", save_all=True, append_images=rest, duration=_CLIP_FRAME_MILLISECONDS, loop=0, optimize=False
        )
