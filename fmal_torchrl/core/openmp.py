"""Importing this before torch keeps its threads from spinning on cores that others need."""

import os

# OpenMP's threads spin while they wait for each other, which on busy cores takes the time of the one they wait for.
# A short spin still bridges the gaps between operators on idle cores. This is read once, when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
