"""The command line."""

import fmal_torchrl.core.openmp  # noqa: F401
