"""Gradient episodic memory."""

from fmal_torchrl.core.options import LARGEST_BATCH, defaults_of, option
from fmal_torchrl.fitting.gradient_projection import GEM
from fmal_torchrl.methods.agem import AveragedGEM

_DEFAULTS = defaults_of(GEM)


class GradientEpisodicMemory(AveragedGEM):
    """The same with a constraint for each old task."""

    projection = GEM
    options = {
        "gem.batch_size": option(_DEFAULTS["batch_size"], "Stored states per old task.", low=1, high=LARGEST_BATCH),
        "gem.margin": option(_DEFAULTS["margin"], "Least multiplier of each old task's gradient in a projection."),
    }
