from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from shunter import ConfigError
from shunter.storage import migrations
from shunter.storage.database import Database
from shunter.storage.tables import metadata


def test_the_migrations_build_the_tables_that_the_code_expects(database):
    with database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        assert migrations.is_current(connection)


def test_threads_that_open_a_new_database_at_once_migrate_it_once(database_url, tmp_path):
    with ThreadPoolExecutor(6) as pool:
        opened = list(pool.map(lambda _: Database.open(database_url, tmp_path), range(6)))
    with opened[0].read() as connection:
        assert migrations.is_current(connection)
    for database in opened:
        database.close()


def test_a_database_from_a_newer_release_is_refused(database, database_url, tmp_path):
    with database.write() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(ConfigError, match="newer Shunter"):
        Database.open(database_url, tmp_path)


def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    (tmp_path / "shunter.db").write_text("my notes " * 100)
    with pytest.raises(ConfigError, match="not a database"):
        Database.open(None, tmp_path)
    assert (tmp_path / "shunter.db").read_text() == "my notes " * 100
