"""The default database, through what happens to a project's folder."""

import shutil
from pathlib import Path

import psutil
import pytest
from quick import ONE_TASK, train
from sqlalchemy import NullPool, create_engine

from fmal_torchrl.cli import report
from fmal_torchrl.tracking.local_database import creating, uri_of
from fmal_torchrl.tracking.store import Store

pytestmark = pytest.mark.usefixtures("short_episodes", "no_picture")


def test_a_project_with_an_awkward_name_is_moved(tmp_path, monkeypatch):
    rename = Path.replace

    def as_windows_renames(source, target):
        assert not {source.resolve(), target.resolve()} & {Path(file.path) for file in psutil.Process().open_files()}
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", as_windows_renames)
    (old := tmp_path / "my%20project?#1").mkdir()
    monkeypatch.chdir(old)
    train(Path("a"), *ONE_TASK)
    assert list(tmp_path.iterdir()) == [old]
    shutil.move(old, new := tmp_path / "100% #2")
    monkeypatch.chdir(tmp_path)
    report.main([str(new / "a"), "--out", str(new / "report")])
    monkeypatch.chdir(new)
    train(Path("b"), *ONE_TASK, "seed=1")
    report.main(["--experiment", "fmal", "--out", "report", "--no-mlflow"])
    assert "2 runs compared, 0 left out" in Path("report/index.html").read_text()
    assert list(tmp_path.iterdir()) == [new]
    assert len(list(new.glob("mlruns/*/*/artifacts/index.html"))) == 1


@pytest.mark.parametrize("no_waiting_for_the_disk", [None])
def test_only_a_database_that_is_being_created_skips_the_wait_for_the_disk(tmp_path):
    def syncs(uri):
        with create_engine(uri, poolclass=NullPool).connect() as connection:
            return connection.exec_driver_sql("PRAGMA synchronous").scalar() > 0

    with creating(database := tmp_path.resolve() / "new 100%.db") as scratch:
        assert not syncs(scratch)
        assert syncs(uri_of(tmp_path / "other.db"))
        assert not database.exists()
    assert database.exists()
    assert syncs(uri_of(database))
    assert syncs(scratch)


def test_a_deleted_experiment_is_named_before_anything_is_written(tmp_path, store):
    store.delete_experiment(Store("gone").experiment_id)
    with pytest.raises(SystemExit, match="'gone' was deleted.*experiment="):
        train(tmp_path, *ONE_TASK, "experiment=gone")
    assert not list(tmp_path.iterdir())


def test_a_report_makes_no_database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="no such database"):
        report.main(["--experiment", "fmal", "--out", "report"])
    assert not list(tmp_path.iterdir())
