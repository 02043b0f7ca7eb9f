"""Throughput while `shunter scale` changes a pool in the middle of a batch. Each call takes half a second."""

import argparse
import time

from tests.fake_provider.server import echo
from tests.support.project import rows, scratch_project
from tests.support.servers import until

CALL_S, SETTLE_S, WATCH_S = 0.5, 2, 6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--distributed", action="store_true")
    with scratch_project(distributed=parser.parse_args().distributed) as (project, _, _):
        project.configure({"small": project.model("small")})
        seen = project.fake_provider.seen
        project.fake_provider.respond = lambda call: time.sleep(CALL_S) or echo(call)
        run = project.start("run", project.write("in.jsonl", rows(1500)), "-o", "out.jsonl", "--json")
        until(lambda: seen)
        for size in (4, 32, 8, 2, 16):
            project.shunter("scale", "small", str(size))
            time.sleep(SETTLE_S)
            before = len(seen)
            time.sleep(WATCH_S)
            print(
                f"{size:3} slots: {(len(seen) - before) / WATCH_S:5.1f} calls a second, of {size / CALL_S:g} possible"
            )
        project.shunter("scale", "small", "64")
        print(f"{run.finish().json['succeeded']:,} rows succeeded, with {len(seen):,} calls.")


if __name__ == "__main__":
    main()
