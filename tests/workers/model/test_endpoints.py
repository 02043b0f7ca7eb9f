"""One model at several endpoints."""

import collections
import contextlib

import pytest

from shunter import Client, ConfigError
from shunter.config.loading import load_config
from tests.fake_provider.latch import Latch
from tests.fake_provider.server import FakeProvider, Raw, Say, echo
from tests.support.project import rows
from tests.support.servers import free_port, until


@pytest.fixture
def second():
    with contextlib.closing(FakeProvider()) as server:
        yield server
    assert not server.malformed


@pytest.fixture
def pair(any_database, second, monkeypatch):
    """Configures one model at two servers, given each endpoint's own settings, and returns a client."""
    project = any_database
    monkeypatch.chdir(project.folder)
    with contextlib.ExitStack() as stack:

        def configure(at_first=None, at_second=None):
            endpoints = [at_first or {}, {"base_url": second.base_url("openai")} | (at_second or {})]
            project.configure({"small": project.model("small", endpoints=endpoints, concurrency=None)})
            return stack.enter_context(Client(database_url=project.environment.get("SHUNTER_DATABASE_URL")))

        yield configure


def test_endpoints_fill_to_their_own_concurrency_and_the_faster_takes_the_rest(pair, fake_provider, second):
    client, slow = pair({"concurrency": 3}, {"concurrency": 2, "model": "my-deployment"}), Latch(fake_provider, after=0)
    with client.workers():
        batch = client.submit_batch(rows(40))
        until(lambda: client.report(batch).succeeded == 37)
        slow.open()
        assert {row.result.model for row in client.results(batch)} == {"small"}
    assert (len(fake_provider.seen), collections.Counter(seen.model for seen in second.seen)) == (
        3,
        {"my-deployment": 37},
    )


def test_requests_that_come_one_at_a_time_use_both_and_a_conversation_stays_at_one(pair, fake_provider, second):
    with (client := pair()).workers():
        for fields in ({}, {}, *[{"conversation": "trip"}] * 4):
            client.result(client.submit("Hi", **fields), timeout=30)
    assert sorted([len(fake_provider.seen), len(second.seen)]) == [1, 5]


@pytest.mark.parametrize(
    "trouble",
    [Raw(429, {}, {"retry-after": "600"}), Raw(429, {}), Raw(503, {}), Raw(401, {}), None],
    ids=["rate limit", "bare 429", "outage", "wrong key", "unreachable"],
)
def test_trouble_at_one_endpoint_moves_the_work_to_the_other(pair, fake_provider, second, trouble):
    fake_provider.respond = lambda seen: trouble
    client = pair({"concurrency": 2} | ({} if trouble else {"base_url": f"http://127.0.0.1:{free_port()}/v1"}))
    receipt = client.run(rows(60))
    assert (receipt.succeeded, len(second.seen), receipt.outages) == (60, 60, {})
    assert len(fake_provider.seen) < 15


@pytest.mark.parametrize("trouble", [Raw(400, {"error": {"message": "Not ready"}}), Say("Half", "abort")])
def test_a_row_that_one_endpoint_spoils_is_answered_by_the_other(pair, fake_provider, trouble):
    fake_provider.respond = lambda seen: trouble
    assert pair().run(rows(30)).succeeded == 30


def test_a_waiting_caller_is_not_kept_through_a_long_series_of_retries(project, site, fake_provider):
    fake_provider.respond = lambda seen: Raw(503, {})
    site().post("/v1/chat/completions", {"model": "small", "messages": [{"role": "user", "content": "Hi"}]}, status=502)
    assert len(fake_provider.seen) == 3


def test_each_endpoint_keeps_its_own_rate_limit(pair, fake_provider, second):
    assert pair({"rpm": 1}).run(rows(20)).succeeded == 20
    assert (len(fake_provider.seen), len(second.seen)) == (1, 19)


def test_an_endpoint_that_comes_back_is_used_again(pair, fake_provider, second):
    fake_provider.respond = lambda seen: Raw(401, {})
    with (client := pair()).workers():
        list(client.results(client.submit_batch(rows(10))))
        fake_provider.respond, failed = echo, len(fake_provider.seen)
        until(lambda: client.result(client.submit("Later"), timeout=30).text and len(fake_provider.seen) - failed >= 3)
        second.respond, served = lambda seen: Raw(503, {}), len(fake_provider.seen)
        results = list(client.results(client.submit_batch(rows(8, seed=1))))
    assert sum(row.result.text is not None for row in results) == len(fake_provider.seen) - served == 8


@pytest.mark.parametrize("endpoints", [1, 2])
def test_a_waiting_caller_gets_an_error_when_everything_is_down(project, site, endpoints):
    nowhere = [{"base_url": f"http://127.0.0.1:{free_port()}/v{n}"} for n in range(endpoints)]
    project.configure({"small": project.model("small", endpoints=nowhere)})
    asked = {"model": "auto", "messages": [{"role": "user", "content": "Hi"}]}
    error = site().post("/v1/chat/completions", asked, status=503)["error"]
    assert (error["code"], "Cannot connect" in error["message"]) == ("model_down", True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"endpoints": [{}, {"rpm": 5}]}, "endpoint 2 has the same address"),
        ({"endpoints": [{"price": 1}]}, "price"),
        ({"provider": "gemini", "api": "responses"}, "needs the provider openai"),
    ],
)
def test_a_wrong_config_names_its_cause(project, settings, cause):
    project.configure({"small": project.model("small") | settings})
    with pytest.raises(ConfigError, match=cause):
        load_config(project.folder / "shunter.yaml")


def test_openais_key_is_not_sent_to_another_endpoints_server(project, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-1")
    endpoints = [{}, {"base_url": "https://example.com/v1", "model": "my-deployment"}]
    project.configure({"m": {"provider": "openai", "model": "gpt-6-luna", "endpoints": endpoints}})
    model = load_config(project.folder / "shunter.yaml").models["m"]
    assert [(each.api_key_env, each.apis[0]) for each in model.endpoints] == [
        ("OPENAI_API_KEY", "responses"),
        (None, "chat"),
    ]
    assert (model.concurrency, model.endpoints[1].prices) == (32, model.prices)
