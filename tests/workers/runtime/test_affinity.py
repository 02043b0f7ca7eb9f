import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shunter.config.loading import load_config
from shunter.workers.live_config import LiveConfig
from shunter.workers.runtime.affinity import Affinity

CORES = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="there is no choice of cores")


def cores_after(project, shares):
    """Of a thread other than the one that chooses."""
    affinity = Affinity(LiveConfig(load_config(project.folder / "shunter.yaml")))
    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(threading.get_native_id).result()
        try:
            return [affinity.note(share) or len(os.sched_getaffinity(thread)) for share in shares]
        finally:
            affinity.note(0)


def test_a_process_keeps_to_one_core_only_while_it_has_most_of_one(project):
    assert cores_after(project, [0.8, 1.1, 0.8, 0.5]) == [len(CORES), 1, 1, len(CORES)]


def test_a_process_that_runs_users_functions_keeps_every_core(project):
    project.configure(checks={"length": "builtins:len"})
    assert cores_after(project, [1.1]) == [len(CORES)]
