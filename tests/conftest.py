import os

import pytest
import torch

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture
def store(shared_store, monkeypatch):
    """A client of the MLflow store that commands log to. Tests share it, since creating one takes seconds."""
    from fmal_torchrl.tracking.store import Store

    monkeypatch.chdir(shared_store)
    return Store("fmal").client
