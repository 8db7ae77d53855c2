import gc
import os

import pytest
import torch
from PIL import Image
from sqlalchemy import Pool, event

from fmal_torchrl.envs.games import Games
from fmal_torchrl.envs.procgen.engines import ENGINES
from fmal_torchrl.envs.procgen.openai_package import import_procgen
from fmal_torchrl.tracking.store import Store

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
QUICK_FOLDERS = {"core", "fitting", "memory", "models"}


def pytest_collection_modifyitems(items):
    """Workers take whole files, so with quick ones at the end they finish together."""
    items.sort(key=lambda item: item.path.parent.name in QUICK_FOLDERS)


def pytest_collection_finish():
    """The garbage collector would otherwise walk every imported module again and again."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    event.listen(Pool, "connect", unsynced := lambda connection, _: connection.execute("PRAGMA synchronous=OFF"))
    yield
    event.remove(Pool, "connect", unsynced)


@pytest.fixture(params=ENGINES)
def engine(request, monkeypatch):
    """Each engine in turn, as the default."""
    if request.param == "openai":
        request.getfixturevalue("openai_engine")
    monkeypatch.setenv("FMAL_ENGINE", request.param)
    return request.param


@pytest.fixture(scope="session")
def openai_engine():
    try:
        import_procgen()
    except ImportError:
        if os.environ.get("CI"):
            raise
        pytest.skip("needs `make install-openai`")


def pytest_fixture_setup(fixturedef):
    """Shared fixtures are built before `seeded` runs, and would depend on whichever test came before."""
    if fixturedef.scope != "function":
        torch.manual_seed(0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture
def store(shared_store, monkeypatch):
    """A client of the MLflow store that commands log to. Tests share it, since creating one takes seconds."""
    monkeypatch.chdir(shared_store)
    return Store("fmal").client


@pytest.fixture
def short_episodes(monkeypatch):
    """Cuts the episodes of recording and evaluation short. Each action adds to the return, so that policies differ."""
    make = Games.make_for_episodes

    def shortened(games, task, purpose, episodes):
        env = make(games, task, purpose, episodes)
        batch, step = env.games, env.games.step

        def scored_step(ids, actions):
            reward, truncated = step(ids, actions)
            reward[ids] += actions[ids] + batch.levels[ids] % 7
            return reward, truncated

        batch.step, batch.limit = scored_step, (3 if "evaluate" in purpose else 8, lambda _: None)
        return env

    monkeypatch.setattr(Games, "make_for_episodes", shortened)


@pytest.fixture
def no_picture(monkeypatch):
    """Leaves out the forgetting picture and saves other figures blank, since rendering takes as long as a quick run."""
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda _, path, **__: Image.new("L", (1, 1)).save(path, "PNG")
    )
    monkeypatch.setattr("fmal_torchrl.analysis.run_analysis.save_forgetting_plot", lambda *_: None)
