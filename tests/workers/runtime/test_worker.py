import threading

from shunter import Client
from shunter.workers.runtime import worker
from tests.support.servers import until


def test_a_worker_that_has_stopped_consuming_connects_again(project, redis, monkeypatch, caplog):
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(worker, "_STALLED_AFTER_S", 0.5)
    with Client(broker_url=redis.url) as client:
        deployment, stalled = client._deployment, threading.Event()
        thread = worker.WorkerThread(deployment.settings, deployment.config, deployment.database)
        thread.start(["classify", "model.small"])
        try:
            assert client.result(client.submit("One", model="small"), timeout=60).text == "re: One"
            consumer = thread._worker.consumer
            consumer.call_soon(lambda: (consumer.task_consumer.cancel(), stalled.set()))
            assert stalled.wait(60)
            until(lambda: not any("b" in each["flags"] for each in redis.client.client_list()))
            assert client.result(client.submit("Two", model="small"), timeout=60).text == "re: Two"
        finally:
            thread.stop(10)
    assert "connects again" in caplog.text
