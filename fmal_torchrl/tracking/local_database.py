"""MLflow's SQLite file, and the ``mlruns`` folder beside it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.request import url2pathname

from sqlalchemy import URL, Pool, event, make_url

from fmal_torchrl.core.files import replacing


def uri_of(database: Path) -> str:
    return URL.create("sqlite", database=str(database)).render_as_string()


def database_at(uri: str) -> Path | None:
    return Path(str(make_url(uri).database)).resolve() if uri.startswith("sqlite:///") else None


@contextmanager
def creating(database: Path) -> Iterator[str]:
    """The URI at which to build it. A store whose creation is cut short in place stays broken for good."""
    with replacing(database) as scratch:
        for leftover in (scratch, scratch.with_name(scratch.name + "-journal")):
            leftover.unlink(missing_ok=True)

        def sync_only_at_the_end(connection: object, _: object) -> None:
            if isinstance(connection, sqlite3.Connection):
                _, _, file = connection.execute("PRAGMA database_list").fetchone()
                if Path(file) == scratch:
                    connection.execute("PRAGMA synchronous=OFF")

        event.listen(Pool, "connect", sync_only_at_the_end)
        try:
            yield uri_of(scratch)
        finally:
            event.remove(Pool, "connect", sync_only_at_the_end)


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
