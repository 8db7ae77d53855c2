"""What runs a batch of games."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from fmal_torchrl.core.spaces import Spaces

type Array = NDArray[Any]

# Debian's and Fedora's packages. The loader names only the first library that it misses, so an engine's go together.
_SYSTEM_PACKAGES = {
    ("libEGL.so", "libOpenGL.so"): ("libegl1 libopengl0", "libglvnd-egl libglvnd-opengl"),
    ("libGL.so", "libglib-2.0", "libgthread-2.0"): ("libgl1 libglib2.0-0", "libglvnd-glx glib2"),
}


class Step(NamedTuple):
    """``frames`` are uint8 ``[n, C, H, W]``. ``scores`` and ``game_over`` are of whole games, with raw rewards."""

    frames: Array
    rewards: Array
    terminated: Array
    truncated: Array
    scores: Array
    game_over: Array


class Engine(Protocol):
    """Games that each have their own seed. ``ids`` selects some."""

    spaces: Spaces

    def reset(self, ids: Array) -> tuple[Array, Array | None]:
        """Start new episodes. Returns frames, and levels if the game has them."""

    def step(self, ids: Array, actions: Array) -> Step: ...

    def close(self) -> None: ...


@contextmanager
def explaining_missing_libraries() -> Iterator[None]:
    try:
        yield
    except (OSError, ImportError) as error:
        # The loader names the missing library just before "cannot open"; a path before it is another's.
        missing = str(error).split(": cannot open")[0].rsplit("/", 1)[-1]
        for libraries, (debian, fedora) in _SYSTEM_PACKAGES.items():
            if any(library in missing for library in libraries):
                raise ImportError(
                    f"The engine needs a system library that is missing ({error}). Install it with "
                    f"`apt install {debian}` or `dnf install {fedora}`."
                ) from error
        raise
