"""Stock Celery workers, `inspect`, Flower, and other brokers and poolers."""

import contextlib
import json
import re

import celery
import psycopg
import pytest
import urllib3

from shunter import Client, ConfigError, UnavailableError
from shunter.broker.app import make_app
from shunter.broker.publisher import check_broker
from shunter.config.settings import Settings
from tests.fake_provider.latch import Latch
from tests.fake_provider.server import KEY
from tests.support import servers
from tests.support.llama import llama_server
from tests.support.project import answer, rows
from tests.support.servers import until


def client_of(project):
    urls = {name: project.environment.get(f"SHUNTER_{name.upper()}") for name in ("database_url", "broker_url")}
    return Client(home=project.folder / ".shunter", config=project.folder / "shunter.yaml", **urls)


def start_flower(project):
    """Start Flower, and return a function that fetches a path of its API."""
    port = servers.free_port()
    options = ("--address=127.0.0.1", f"--port={port}")
    project.python("-m", "celery", "-A", "shunter", "flower", *options, FLOWER_UNAUTHENTICATED_API="true")
    until(lambda: servers.listens(port), "Flower")
    return lambda path: urllib3.request("GET", f"http://127.0.0.1:{port}/api/{path}", timeout=60).json()


def test_a_batch_runs_on_stock_workers_against_llama_cpp_while_flower_watches(
    distributed, app, redis, tmp_path_factory
):
    project, capitals = distributed, {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
    with llama_server(tmp_path_factory.mktemp("llama")) as url, client_of(project) as client:
        project.configure({"smol": project.model("smol", base_url=url, concurrency=1)})
        workers = [project.celery_worker("classify,learn", "-E"), project.celery_worker("model.smol", "-c", "4", "-E")]
        flower = start_flower(project)
        until(lambda: len(flower("workers?refresh=1")) == 2)

        assert app.control.cancel_consumer("model.smol", reply=True, timeout=5, limit=2)
        asked = [{"prompt": f"What is the capital of {country}?", "temperature": 0} for country in capitals]
        batch = client.submit_batch(asked, max_tokens=12)
        until(
            lambda: (
                "has 3 tasks and no worker" in str(client.report(batch).why) and redis.client.llen("model.smol") == 3
            )
        )
        assert [client.explain(f"task_{n}")["calls"] for n in (1, 2, 3)] == [[], [], []]

        app.control.add_consumer("model.smol", destination=["model.smol-1@tests"])
        texts = [row.result.text for row in client.results(batch)]
        assert [capital in text for capital, text in zip(capitals.values(), texts, strict=True)] == [True] * 3
        fields = {"prompt": "What is the capital of Spain?", "max_tokens": 12, "temperature": 0}
        sent = app.send_task("shunter.submit", kwargs=fields, queue="classify")
        assert "Madrid" in sent.get(90)["text"]

        flower("workers?refresh=1")
        assert {"name": "model.smol", "messages": 0} in flower("queues/length")["active_queues"]
        until(lambda: flower("tasks").get(sent.id, {}).get("state") == "SUCCESS")
        until(
            lambda: len([t for t in flower("tasks?taskname=shunter.call").values() if "smol" in str(t["result"])]) == 4
        )
        shown = json.dumps([flower("tasks"), flower("workers?refresh=1"), *(worker.err for worker in workers)])
        assert not re.search(f"capital|Paris|Madrid|{KEY}", shown)


def test_a_stock_worker_shows_its_calls_follows_scale_and_shuts_down_warm(distributed, app, redis, fake_provider):
    project, latch = distributed, Latch(fake_provider, after=0)
    project.configure({"small": project.model("small", concurrency=2)})
    project.start("worker", "router")
    with client_of(project) as client:
        batch = client.submit_batch(rows(20))
        until(lambda: redis.client.llen("model.small") == 4)
        worker = project.celery_worker("model.small", "-c", "5")
        latch.wait_until_holding(2)
        assert len(until(lambda: (replies := app.control.ping(timeout=5, limit=2))[1:] and replies)) == 2

        def active():
            return [task["name"] for task in app.control.inspect(["model.small-1@tests"], 5).active().popitem()[1]]

        until(lambda: active() == ["shunter.call"] * 2)
        project.shunter("scale", "small", "9")
        latch.wait_until_holding(5)
        interactive = client.submit("Now")
        latch.wait_until_holding(6)

        worker.process.terminate()
        until(lambda: "Warm shutdown" in worker.out)
        until(lambda: not app.control.ping(["model.small-1@tests"], timeout=2))
        latch.open()
        worker.finish()
        assert (len(fake_provider.seen), client.report(batch).succeeded, client.result(interactive).text) == (
            6,
            5,
            "re: Now",
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [(("-Q", "model.smal"), "did you mean 'model.small'"), (("-P", "solo"), "give -P threads")],
)
def test_a_stock_worker_names_a_mistake(project, redis, options, cause):
    worker = project.python("-m", "celery", "-A", "shunter", "-b", redis.url, "worker", *options)
    assert cause in worker.finish(2).err


def test_rabbitmq_carries_a_routed_batch_and_a_producers_task(project, postgresql, rabbitmq, fake_provider):
    project.environment |= {"SHUNTER_DATABASE_URL": postgresql.new_database(), "SHUNTER_BROKER_URL": rabbitmq.url}
    project.environment["SHUNTER_LEASE_S"] = "4"
    project.configure(routing={})
    latch = Latch(fake_provider, after=20)
    first = project.python("-m", "celery", "-A", "shunter", "worker")
    with (
        client_of(project) as client,
        celery.Celery(broker=rabbitmq.url, backend="rpc://", set_as_current=False) as app,
    ):
        batch = client.submit_batch(rows(60))
        latch.wait_until_holding(1)
        first.signal_all()
        latch.open()
        project.start("up")
        assert [row.result.text for row in client.results(batch)] == [f"re: {row['prompt']}" for row in rows(60)]
        assert app.send_task("shunter.submit", ["Hi"], queue="classify").get(90)["text"] == "re: Hi"
        until(lambda: len(app.control.ping(timeout=5, limit=4)) == 4)
    wrong = rabbitmq.url.replace(":guest@", ":not-it@")
    refused = project.shunter("worker", "router", status=2, SHUNTER_BROKER_URL=wrong).err
    assert ("Cannot use RabbitMQ" in refused, "not-it" in refused) == (True, False)


def test_a_transport_with_no_event_loop_works_too(project, fake_provider):
    project.environment["SHUNTER_BROKER_URL"] = f"sqla+sqlite:///{project.folder}/broker.db"
    assert project.run(rows(5, model="small")).json["succeeded"] == len(fake_provider.seen) == 5


def test_postgresql_behind_pgbouncer_in_transaction_mode_is_left_as_it_was(distributed, postgresql, fake_provider):
    project = distributed
    project.configure(routing={})
    with servers.pgbouncer(postgresql, project.environment["SHUNTER_DATABASE_URL"]) as url:
        run = project.run(rows(120), "--budget", "5", SHUNTER_DATABASE_URL=url)
        assert ([answer(line) for line in project.lines()], "warning" in run.err) == (
            [f"re: {row['prompt']}" for row in rows(120)],
            False,
        )
        query = """SELECT name FROM pg_settings WHERE source = 'session' UNION SELECT name FROM pg_prepared_statements
            UNION SELECT pg_listening_channels() UNION SELECT locktype FROM pg_locks WHERE locktype = 'advisory'"""
        with psycopg.connect(url) as one, psycopg.connect(url) as other:
            assert [client.execute(query).fetchall() for client in (one, other)] == [[], []]


def test_workers_wait_for_a_broker_that_is_away_and_status_says_so(distributed, redis, fake_provider):
    redis.stop()
    distributed.configure({"small": distributed.model("small")})
    distributed.start("up")
    with client_of(distributed) as client:
        batch, task = client.submit_batch(rows(12)), client.submit("Hi")
        until(lambda: "broker_down" in [why.code for why in client.report(batch).why])
        assert ("Cannot use Redis" in distributed.shunter("doctor", status=1).out, fake_provider.seen) == (True, [])
        redis.start()
        assert (len(list(client.results(batch))), client.result(task).text, len(fake_provider.seen)) == (
            12,
            "re: Hi",
            13,
        )


def test_every_connection_over_tls_verifies_the_certificate(project, tmp_path):
    port, (certificate, key) = servers.free_port(), servers.self_signed(tmp_path)
    tls = ("--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key)
    with contextlib.ExitStack() as stack:
        stack.callback(servers.Redis(*map(str, tls), "--tls-auth-clients", "no").stop)
        url = f"rediss://localhost:{port}/0"
        for unverified in (
            url,
            url.upper(),
            f"{url}?ssl_check_hostname=true",
            f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}",
        ):
            app = make_app(Settings.resolve(broker_url=unverified))
            for connect in (
                app.connection_for_read().connect,
                app.connection_for_write().connect,
                app.backend.client.ping,
            ):
                with pytest.raises(Exception, match="CERTIFICATE_VERIFY_FAILED"):
                    connect()
        for address in (f"amqps://localhost:{port}//", f"amqps://127.0.0.1:{port}//?ssl_ca_certs={certificate}"):
            with pytest.raises(ConfigError, match="CERTIFICATE_VERIFY_FAILED"):
                check_broker(Settings.resolve(broker_url=address))
        # With a certificate that is trusted, it gets as far as finding that the server is no RabbitMQ.
        with pytest.raises(UnavailableError):
            check_broker(Settings.resolve(broker_url=f"amqps://localhost:{port}//?ssl_ca_certs={certificate}"))
        assert "CERTIFICATE_VERIFY_FAILED" in project.shunter("worker", "router", status=2, SHUNTER_BROKER_URL=url).err
        assert (
            project.run(rows(2, model="small"), SHUNTER_BROKER_URL=f"{url}?ssl_ca_certs={certificate}").json[
                "succeeded"
            ]
            == 2
        )
