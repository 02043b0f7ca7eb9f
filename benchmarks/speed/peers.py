"""Tasks a second through the two peers. Neither's start-up is counted."""

import os
import subprocess
import sys

from benchmarks.speed.bench import HERE, SLOTS, bench
from tests.support.project import Command

# The quickest of the settings that were tried.
_POOLS = {"classify": "-P solo", "call": f"-P threads -c {SLOTS}", "learn": "-P solo"}
_LITELLM = HERE.parent.parent / ".venv-peers"


def litellm_python():
    """LiteLLM has an environment of its own, which the first run makes."""
    if not (_LITELLM / "bin/litellm").exists():
        print(f"Installing LiteLLM in {_LITELLM}.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", _LITELLM], check=True)
        subprocess.run([_LITELLM / "bin/pip", "install", "-q", "litellm"], check=True)
    return _LITELLM / "bin/python"


def litellm(count):
    with bench(distributed=False) as here:
        return _rate(here, count, [litellm_python(), HERE / "gather.py", here.url(), str(SLOTS)], os.environ)


def chain(count):
    with bench(distributed=True) as here:
        environment = os.environ | {"CHAIN_BROKER": here.redis.url, "CHAIN_URL": here.url()}
        worker = [sys.executable, "-m", "celery", "-A", "chain", "worker", "-l", "error"]
        worker += ["--without-gossip", "--without-mingle", "--without-heartbeat", "--prefetch-multiplier", "0"]
        workers = [
            Command([*worker, "-Q", f"chain.{step}", *pool.split()], HERE, environment) for step, pool in _POOLS.items()
        ]
        try:
            return _rate(here, count, [sys.executable, HERE / "chain.py"], environment)
        finally:
            for each in workers:
                each.close()


def _rate(here, count, command, environment):
    with here.write(count).open() as rows:
        printed = subprocess.run(command, stdin=rows, stdout=subprocess.PIPE, env=environment, check=True).stdout
    assert here.calls() >= count
    return count / float(printed.split()[-1])
