"""Schemathesis at length, in all its phases, against `shunter serve` on each database."""

import argparse
import contextlib
import subprocess
import sys
from pathlib import Path

from tests.support import servers
from tests.support.project import scratch_project
from tests.support.site import served


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", default="100", help="For each operation.")
    parser.add_argument("--seed", default="1")
    options, status = parser.parse_args(), 0
    for on_postgresql in (False, True):
        with contextlib.ExitStack() as stack:
            project, _, _ = stack.enter_context(scratch_project(distributed=False))
            if on_postgresql:
                stack.callback((server := servers.PostgreSQL()).remove)
                project.environment["SHUNTER_DATABASE_URL"] = server.new_database()
            site, serving = served(project, SHUNTER_LOG="error")
            site.openai().files.create(file=("in.jsonl", b'{"prompt": "Hello"}'), purpose="batch")
            command = [Path(sys.executable).with_name("schemathesis"), "run", f"{site.url}/openapi.json"]
            command += ["--checks", "not_a_server_error", "--max-examples", options.examples, "--seed", options.seed]
            # The routes that pause a model go last, as any request for a reply would wait from then on.
            for choice in ("--exclude-path-regex", "--include-path-regex"):
                status |= subprocess.run([*command, choice, "^/api/pools/"], cwd=project.folder).returncode
            print(serving.err)
    sys.exit(status)


if __name__ == "__main__":
    main()
