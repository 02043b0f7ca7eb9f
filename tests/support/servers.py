"""A Redis and a PostgreSQL of the tests' own, on free ports of this machine."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg
import redis

CAN_FILL_DISK = shutil.which("prlimit") is not None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, what="the condition", timeout_s=90):
    """Wait for a condition. The time limit only ends a test that would hang."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def program(name):
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    found = shutil.which(name) or (debian and debian[-1])
    assert found, f"the tests need {name}; scripts/test installs it"
    return str(found)


@contextlib.contextmanager
def disk_full(pids, user=None):
    """Every write of these processes to a file fails, as on a full disk."""

    def limit(size):
        for pid in pids:
            subprocess.run(["prlimit", f"--pid={pid}", f"--fsize={size}:"], user=user, capture_output=True)

    limit(0)
    try:
        yield
    finally:
        limit("unlimited")


class Redis:
    def __init__(self):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(host="127.0.0.1", port=self.port, retry=None)
        self.start()

    def start(self):
        options = [
            "--bind",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--save",
            "",
            "--dir",
            tempfile.gettempdir(),
        ]
        self._process = subprocess.Popen([program("redis-server"), *options], stdout=subprocess.DEVNULL)
        until(self._answers, "Redis")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


class PostgreSQL:
    def __init__(self, durable=False):
        self.port = free_port()
        self._durable = durable
        self._folder = Path(tempfile.mkdtemp(prefix="shunter-postgresql-"))
        # PostgreSQL refuses to run as root.
        self._as = {"user": "nobody" if os.geteuid() == 0 else None, "cwd": self._folder}
        if self._as["user"]:
            shutil.chown(self._folder, "nobody")
        self._numbers = itertools.count()
        options = ["-U", "shunter", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run([program("initdb"), "-D", "data", *options], check=True, capture_output=True, **self._as)
        self.start()

    def start(self):
        options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", "", *([] if self._durable else ["-F"])]
        command = [program("postgres"), "-D", "data", *options]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._as)
        until(self._answers, "PostgreSQL")

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    @contextlib.contextmanager
    def disk_full(self):
        """The server cannot write its log, and stops. It is started again when there is room."""
        with disk_full(self.pids(), self._as["user"]):
            yield
        self._process.wait(60)
        self.start()

    def pids(self):
        listed = subprocess.run(["pgrep", "-P", str(self._process.pid)], capture_output=True, text=True).stdout
        return [self._process.pid, *listed.split()]

    def remove(self):
        self.stop()
        shutil.rmtree(self._folder)

    def new_database(self):
        name = f"test_{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, database):
        return f"postgresql://shunter@127.0.0.1:{self.port}/{database}"

    def _answers(self):
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self._url("postgres")):
            return True
