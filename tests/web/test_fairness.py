"""One key cannot spoil another's work."""

import pytest

from shunter import Client
from shunter.storage.records import learning
from tests.fake_provider.latch import Latch
from tests.fake_provider.server import Say
from tests.support.project import rows
from tests.support.servers import until

pytestmark = pytest.mark.slow


def lettered(letter, count):
    return [{"prompt": f"{letter} {n}", "model": "small"} for n in range(count)]


def test_a_keys_priority_orders_its_own_batches_and_holds_up_no_other_key(any_database, site, fake_provider):
    any_database.configure({"small": any_database.model("small", concurrency=1), "large": any_database.model("large")})
    web, latch = site(), Latch(fake_provider, after=0)
    ann, bob = (Client(url=web.url, api_key=web.key(name)) for name in ("ann", "bob"))
    batches = [ann.submit_batch(lettered("a", 40), priority=100), ann.submit_batch(lettered("z", 10), priority=50)]
    other = bob.submit_batch(lettered("b", 10))
    until(lambda: all(row.result.reason for row in bob.results(other, wait=False)))
    latch.open()
    list(bob.results(other)), [list(ann.results(batch)) for batch in batches]
    order = "".join(seen.prompt[0] for seen in fake_provider.seen)
    assert (order.rindex("b") < order.rindex("a"), order.endswith("z" * 10)) == (True, True), order


def test_a_keys_interactive_task_passes_no_other_keys(project, site, fake_provider):
    project.configure({"small": project.model("small", concurrency=1)})
    web, latch = site(), Latch(fake_provider, after=0)
    ann, bob = (Client(url=web.url, api_key=web.key(name)) for name in ("ann", "bob"))
    bob.submit("first")
    latch.wait_until_holding(1)
    second = bob.submit("second")
    until(lambda: bob.result(second, wait=False).reason)
    third = ann.submit("third", priority=100)
    until(lambda: ann.result(third, wait=False).reason)
    latch.open()
    ann.result(third), bob.result(second)
    assert [seen.prompt for seen in fake_provider.seen] == ["first", "second", "third"]


@pytest.mark.parametrize("operator", [False, True], ids=["a tenant", "an operator"])
def test_a_flood_of_chats_takes_no_jobs_student(project, site, fake_provider, monkeypatch, operator):
    monkeypatch.setattr("shunter.storage.records.learning._WORKLOADS_KEPT", 4)
    project.configure(routing={})
    fake_provider.respond = lambda seen: Say("yes")
    web = site()
    ann, bob = (Client(url=web.url, api_key=web.key(name, operator=operator)) for name in ("ann", "bob"))
    ann.run(rows(60), labels="yes,no", job="nightly")

    def workloads():
        with web.deployment.database.read() as connection:
            return not learning.anything_new(connection) and set(learning.workload_keys(connection))

    of_the_job = until(workloads)
    for n in range(8):
        bob.result(bob.submit("Hello", system=f"You are assistant {n}."))
    assert (len(kept := until(workloads)), kept > of_the_job) == (5, True)
