"""Each measure yields the lines of its findings."""

import statistics
import subprocess
import time

from benchmarks.speed import database, peers
from benchmarks.speed.bench import MODES, bench, cpu_s, peak_mb
from tests.support.servers import until

ROWS = 6000
SIX = ("a", "b", "c", "d", "e", "f")


def spread(values, form=",.0f"):
    middle = f"{statistics.median(values):{form}}"
    return f"{middle} ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else middle


def end_to_end(distributed, count=ROWS):
    """From a file to the last result in the caller's hands, with the workers ready beforehand, as the peers' are."""
    with bench(distributed=distributed) as here, here.client() as client:
        file = here.write(count)
        here.up()
        began = time.monotonic()
        answered = sum(row.result.text is not None for row in client.results(client.submit_batch(file)))
        seconds = time.monotonic() - began
        assert answered == count <= here.calls()
        return count / seconds


def throughput(rounds):
    """The contestants take turns, so that each ratio is of neighbours in time."""
    rates = {name: [] for name in ("Celery chain", "LiteLLM", *MODES)}
    for _ in range(rounds):
        rates["Celery chain"].append(peers.chain(ROWS))
        for mode, distributed in MODES.items():
            rates[mode].append(end_to_end(distributed))
        rates["LiteLLM"].append(peers.litellm(ROWS))
    for name, own in rates.items():
        ratios = [
            f", {spread([ours / theirs for ours, theirs in zip(own, rates[peer], strict=True)], '.2f')} × {peer}"
            for peer in rates
            if name in MODES and peer not in MODES
        ]
        yield f"{name}: {spread(own)} tasks a second{''.join(ratios)}"


def in_flight(_rounds):
    for mode, distributed in MODES.items():
        with bench(distributed=distributed) as here, here.client() as client:
            here.configure(["small"], call_s=2, slots=500)
            here.up()
            client.submit_batch(here.write(12_000))
            until(lambda here=here: here.calls() > 1500)
            rate = here.calls_a_second(30)
            yield f"{mode}: 500 calls of 2 s at once make {rate:.0f} a second, {rate / 250:.0%} of the limit"


def latency(rounds):
    """The stand-in's own time, a fraction of a millisecond, is counted as ours."""
    for mode, distributed in MODES.items():
        with bench(distributed=distributed) as here, here.client() as client:
            here.up()
            times = []
            for n in range(-10, 100 * rounds):
                time.sleep(0.15)
                began = time.monotonic()
                assert client.result(client.submit(f"Name thing {n}."), timeout=30).text
                times += [(time.monotonic() - began) * 1000] * (n >= 0)
            median, p99 = statistics.median(times), statistics.quantiles(times, n=100, method="inclusive")[-1]
            yield f"{mode}: one task from another process takes {median:.0f} ms at the median, {p99:.0f} ms at p99"


def submit(rounds):
    for mode, distributed in MODES.items():
        rates = []
        for _ in range(rounds):
            with bench(distributed=distributed) as here:
                here.project.shunter("status")
                rates.append(50_000 / _seconds(here, "submit", here.write(50_000)))
        yield f"{mode}: 'shunter submit' takes {spread(rates)} rows a second, start-up included"


def start(rounds):
    for mode, distributed in MODES.items():
        helps, runs = [], []
        for _ in range(rounds):
            with bench(distributed=distributed) as here:
                helps += [_seconds(here, "--help") for _ in range(3)]
                runs.append(_seconds(here, "run", here.write(1), "-o", "out.jsonl"))
        yield f"{mode}: --help takes {spread(helps, '.2f')} s, a one-row run on a new database {spread(runs, '.1f')} s"


def scale(_rounds):
    """Each batch is timed over the same stretch, after its slow start, and is then left."""
    for mode, distributed in MODES.items():
        for count in (10_000, 100_000, 1_000_000):
            with bench(distributed=distributed) as here:
                run = here.project.start("run", here.write(count), "-o", "out.jsonl")
                until(lambda here=here: time.sleep(0.1) or here.calls() > 2000, timeout_s=900)
                before, began = here.calls(), time.monotonic()
                until(lambda here=here: time.sleep(0.1) or here.calls() > 9000, timeout_s=900)
                each_ms = (time.monotonic() - began) * 1000 / (here.calls() - before)
                yield f"{mode}, {count:,} rows: {each_ms:.2f} ms a call, {peak_mb(run):.0f} MB"
                if count == 1_000_000:
                    run.process.terminate()
                    run.finish(status=3)
                    yield f"{mode}, {count:,} rows: {database.hot_statements(here)}"


def work(_rounds):
    return database.work(ROWS)


def footprint(_rounds):
    with bench(distributed=False) as here, here.client() as client:
        here.configure(SIX)
        workers = here.up()
        assert len(list(client.results(client.submit_batch(here.write(ROWS))))) == ROWS
        time.sleep(10)
        before = cpu_s(workers.survivors())
        time.sleep(30)
        idle = (cpu_s(workers.survivors()) - before) / 30
        yield f"embedded, six models: {peak_mb(workers):.0f} MB at most over {ROWS:,} rows; idle, {idle:.1%} of a core"


def _seconds(here, *arguments):
    command = here.project.start(*arguments)
    began = time.monotonic()
    # Without a timeout, the wait does not poll.
    if command.process.wait():
        raise subprocess.CalledProcessError(command.process.returncode, arguments, stderr=command.err)
    return time.monotonic() - began
