"""Three workers against a provider that allows 1,200 requests a minute, on Redis with PostgreSQL.

    python -m benchmarks.limits [--tasks 2400]

The limit is known from the config, then from the provider's headers, and then not at all.
"""

import argparse

from tests.fake_provider.rate_limits import RateLimited
from tests.support.project import rows, scratch_project
from tests.support.servers import until

RPM = 1200


def measure(known_from, tasks):
    with scratch_project(distributed=True) as (project, *_):
        provider = project.fake_provider.respond = RateLimited(RPM, latency_s=0.2, announce=known_from == "headers")
        limit = {"rpm": RPM} if known_from == "config" else {}
        project.configure({"small": project.model("small", concurrency=16, **limit)})
        roles = [("router",), ("learner",), *[("model", "small")] * 3]
        workers = [project.start("worker", *role) for role in roles]
        until(lambda: all('"ready"' in worker.err for worker in workers))
        project.shunter("submit", project.write("in.jsonl", rows(tasks)))
        project.start("results", "batch_1", "-o", "out.jsonl", "--wait").finish(timeout_s=tasks)
    accepted, refused = provider.accepted, len(provider.refused)
    rate = 60 * (len(accepted) - 1) / (accepted[-1] - accepted[0])
    print(
        f"{known_from:8} {rate / RPM:.1%} of the limit, {refused / (refused + len(accepted)):.2%} refused ({refused})",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=2400)
    tasks = parser.parse_args().tasks
    for known_from in ("config", "headers", "nowhere"):
        measure(known_from, tasks)


if __name__ == "__main__":
    main()
