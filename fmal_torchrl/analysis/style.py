"""One look for every figure."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.textpath import TextPath
from matplotlib.transforms import Affine2D

from fmal_torchrl.core.files import replacing

# Okabe and Ito's palette and Paul Tol's muted one, both made for colour-blind readers. No set of this many
# colours is enough alone, so markers differ too.
TASK_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_LETTERS = (TextPath((0, 0), letter) for letter in "ABCEFGHJKLMNQRSTUVWYZ")  # As "$A$", they would need mathtext.
MARKERS = (
    *"os^DvPX*<>+x1",
    *(path.transformed(Affine2D().translate(*-path.get_extents().corners().mean(0))) for path in _LETTERS),
)
_METHOD_COLOURS = {
    "fmal": "#0072B2",
    "fam": "#88CCEE",
    "lm": "#E69F00",
    "finetune": "#888888",
    "experts": "#7755EE",
    "fmal_plus": "#D55E00",
    "distill": "#CC6677",
    "der": "#882255",
    "clear": "#332288",
    "ewc": "#999933",
    "online_ewc": "#AA4499",
    "specialists": "#000000",
    "fm_lm": "#117733",
    "gem": "#6699CC",
    "agem": "#004488",
    "l2": "#666633",
    "si": "#997700",
    "mas": "#CCBB44",
    "lwf": "#EE99AA",
    "pnc": "#994455",
    "packnet": "#225522",
    "progressive": "#009988",
    "fm": "#44AA99",
}
_OTHER_COLOURS = ("#EE3377", "#663333", "#225555", "#DDCC77")
_SETTINGS = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "text.parse_math": False,  # A name with dollar signs stays text.
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
}


def method_styles(methods: Sequence[str]) -> list[dict[str, Any]]:
    """A built-in method has one colour and marker in every figure. Other rows get markers that none here has."""
    own = {method: MARKERS[index] for index, method in enumerate(_METHOD_COLOURS) if method in methods}
    markers = itertools.cycle([marker for marker in MARKERS if marker not in own.values()])
    others = dict(zip(sorted({*methods} - {*own}), itertools.cycle(_OTHER_COLOURS), strict=False))
    colours = _METHOD_COLOURS | others
    return [{"color": colours[method], "marker": own.pop(method, None) or next(markers)} for method in methods]


def task_style(index: int) -> dict[str, Any]:
    return {"color": TASK_COLOURS[index % len(TASK_COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


@contextmanager
def drawing(path: Path, width: float, height: float, formats: Sequence[str] = ("png", "pdf")) -> Iterator[Figure]:
    """Yields a figure of that size in inches, and saves it at ``path`` with each suffix."""
    with matplotlib.rc_context(_SETTINGS):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, height))
        yield figure
        for suffix in formats:
            with replacing(path.with_name(f"{path.name}.{suffix}")) as scratch:
                figure.savefig(scratch, format=suffix, dpi=150)
            figure.set_layout_engine("none")  # Laying out takes most of the time, and once is enough.
