"""Records the public surface, and a dump of the unreleased format for each database. Run it before a release."""

import contextlib
import gzip
import os
import sqlite3
import subprocess

from shunter import Client
from shunter.storage.migrations import HEAD
from tests.support import servers
from tests.support.project import scratch_project
from tests.test_compatibility import RELEASED, STORED_ROWS, surface


def fill(url):
    """Store what `tests/test_compatibility.py` looks for, and return the public surface."""
    with Client(database_url=url) as client:
        client.run(STORED_ROWS)
        with client.workers():
            client.result(task := client.submit("Name a bird.", user="ann"))
            client.feedback(task, "failed")
        return sorted(set(surface(client)))


def save(name, text):
    (RELEASED / name).write_bytes(gzip.compress(text.encode(), mtime=0))


def main():
    with (
        scratch_project(distributed=False) as (project, _, _),
        contextlib.chdir(project.folder),
        contextlib.ExitStack() as stack,
    ):
        os.environ |= project.environment
        project.configure(routing={})
        (RELEASED / "surface.txt").write_text("".join(f"{line}\n" for line in fill(None)))
        with contextlib.closing(sqlite3.connect(".shunter/shunter.db")) as stored:
            save(f"{HEAD}.sql.gz", "\n".join(stored.iterdump()))

        stack.callback((server := servers.PostgreSQL()).remove)
        fill(url := server.new_database())
        command = [servers.program("pg_dump"), "--inserts", "--no-owner", url]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
        # Only psql reads the lines that start with a backslash.
        save(f"{HEAD}-postgresql.sql.gz", "\n".join(line for line in lines if not line.startswith("\\")))


if __name__ == "__main__":
    main()
