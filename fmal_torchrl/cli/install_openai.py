"""``fmal-install-openai``: add OpenAI's engine to this Python environment."""

import argparse
import subprocess
import sys
from collections.abc import Sequence

from fmal_torchrl.cli.errors import explaining_failure
from fmal_torchrl.envs import make_procgen
from fmal_torchrl.envs.procgen.openai_package import install_procgen


def main(arguments: Sequence[str] | None = None) -> None:
    description = "Install OpenAI's procgen and gym into this Python environment, for engine=openai."
    argparse.ArgumentParser("fmal-install-openai", description=description).parse_args(arguments)
    with explaining_failure("fmal-install-openai"):
        try:
            install_procgen()
        except subprocess.CalledProcessError:
            sys.exit("fmal-install-openai: pip failed, as shown above. OpenAI built its engine only for x86-64.")
        make_procgen("maze", engine="openai").close()  # A missing system library fails here.
    print("engine=openai is ready.")
