import pytest

from fmal_torchrl.core.fingerprints import fingerprint

CODE = """
import argparse, gymnasium, torch
args, levels, drop, seed = argparse.Namespace(w=1), range(10), torch.nn.Dropout(0.1), 0

def helper(frame):
    return frame[34:194]

def make():
    class Game:
        actions = gymnasium.spaces.Discrete(3)

        def step(self, frame):
            if self.seed:
                frame = drop(frame)
                frame += args.w
            return helper(frame), levels
    return Game
"""


def marked(code):
    exec(code, names := {"__name__": "__main__"})
    return fingerprint(names["make"])


@pytest.mark.parametrize(
    "edit",
    [
        ("34:", "0:"),
        ("(3)", "(4)"),
        ("w=1", "w=2"),
        ("(10)", "(20)"),
        ("0.1", "0.5"),
        ("+=", "-="),
        ("    frame +=", "frame +="),
    ],
    ids=str,
)
def test_an_edit_counts(edit):
    assert marked(CODE.replace(*edit)) != marked(CODE)


@pytest.mark.parametrize(
    "edit",
    [
        ("), 0", "), 1"),
        ("def make", "# Hm.\ndef make"),
        ("(frame):", "(frame):\n    'Crops.'"),
        ("Game:", "Game:\n        'Mine.'"),
    ],
    ids=str,
)
def test_comments_and_globals_that_it_never_reads_do_not(edit):
    assert edit[0] in CODE
    assert marked(CODE.replace(*edit)) == marked(CODE)
