"""How soon an interactive task's call starts while a batch of 50,000 fills the same model's pool.

    python -m benchmarks.interactive

The batch's calls take 5 s each, and then no time at all, which keeps the machine busy.
"""

import os
import statistics
import time

from shunter import Client
from tests.fake_provider.server import echo
from tests.support.project import rows, scratch_project
from tests.support.servers import until

BATCH, INTERACTIVE = 50_000, 50


def measure(distributed):
    with scratch_project(distributed=distributed) as (project, *_):
        arrived, latency_s = {}, 0

        def respond(seen):
            arrived[seen.prompt] = time.monotonic()
            time.sleep(0 if seen.prompt.startswith("Interactive") else latency_s)
            return echo(seen)

        project.fake_provider.respond = respond
        project.configure({"small": project.model("small", concurrency=16)})
        project.start("submit", project.write("in.jsonl", rows(BATCH))).finish(timeout_s=600)
        project.start("up")
        until(lambda: len(arrived) > 100)
        os.environ.update(project.environment)
        with Client(home=project.folder / ".shunter", config=project.folder / "shunter.yaml") as client:
            for latency_s in (5, 0):
                waits = []
                for n in range(INTERACTIVE):
                    time.sleep(0.2)
                    prompt, began = f"Interactive {latency_s} {n}", time.monotonic()
                    client.result(client.submit(prompt), timeout=60)
                    waits.append(arrived[prompt] - began)
                print(
                    f"{'distributed' if distributed else 'embedded':12} calls of {latency_s} s: "
                    f"median {statistics.median(waits):.3f} s, longest {max(waits):.3f} s"
                )
        assert len(arrived) < BATCH, "the batch ended too soon"


if __name__ == "__main__":
    measure(distributed=False)
    measure(distributed=True)
