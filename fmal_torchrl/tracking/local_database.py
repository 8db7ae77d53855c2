"""MLflow's SQLite file, and the ``mlruns`` folder beside it."""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.request import url2pathname

from sqlalchemy import URL, make_url


def uri_of(database: Path) -> str:
    return URL.create("sqlite", database=str(database)).render_as_string()


def database_at(uri: str) -> Path | None:
    return Path(str(make_url(uri).database)).resolve() if uri.startswith("sqlite:///") else None


def relocate_artifacts(database: Path, *, is_default: bool) -> None:
    """Point experiments and their runs at the ``mlruns`` beside ``database``, if that is where they belong.

    MLflow stores absolute paths, which go stale when a project moves, and misreads a ``%`` in them.
    """
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        for number, old in connection.execute("SELECT experiment_id, artifact_location FROM experiments").fetchall():
            beside = database.parent / "mlruns" / str(number)
            place = Path(url2pathname(old, require_scheme=True) if old.startswith("file:") else old)
            if old == beside.as_uri() or not place.is_absolute() or place.parts[-2:] != beside.parts[-2:]:
                continue
            if place == beside or beside.exists() or (is_default and not place.exists()):
                values = {"number": number, "old": old, "new": beside.as_uri()}
                connection.execute("UPDATE experiments SET artifact_location=:new WHERE experiment_id=:number", values)
                connection.execute(
                    "UPDATE runs SET artifact_uri = :new || substr(artifact_uri, length(:old) + 1) "
                    "WHERE substr(artifact_uri, 1, length(:old) + 1) = :old || '/'",
                    values,
                )
