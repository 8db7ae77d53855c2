"""Installing and importing OpenAI's ``procgen``.

It asks for Python 3.10 and NumPy 1, but loads its engine through cffi and runs on later ones. It gets a folder of
its own inside the environment, where pip does not see those requirements.
"""

import importlib
import io
import subprocess
import sys
import sysconfig
import warnings
from contextlib import redirect_stderr
from pathlib import Path
from types import ModuleType

FOLDER = Path(sysconfig.get_path("platlib")) / "fmal_openai_engine"
_PURE_PYTHON = ("gym==0.26.2", "gym3==0.3.3", "imageio==2.39.0")
_ENGINE = ("--python-version=3.10", "--only-binary=:all:", "procgen==0.10.7")


def install_procgen() -> None:
    pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--upgrade", "--target", str(FOLDER)]
    # The engine comes last, so that an install that was cut short counts as missing.
    for packages in (_PURE_PYTHON, _ENGINE):
        subprocess.run([*pip, *packages], check=True)


def import_procgen() -> ModuleType:
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    try:
        # gym prints that it is unmaintained, and procgen warns of its old calls to it.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            return importlib.import_module("procgen")
    except ModuleNotFoundError as error:
        command = Path(sysconfig.get_path("scripts")) / "fmal-install-openai"
        raise ImportError(f"engine=openai needs {error.name}, which is not installed. Run {command}") from error
