import threading

from shunter.tasks.states import TaskRef
from shunter.workers.broker import Publisher
from shunter.workers.runtime import consumer as consuming
from tests.support.servers import until


def test_a_worker_that_has_gone_deaf_connects_again(redis, monkeypatch):
    monkeypatch.setattr(consuming, "_DEAF_AFTER_S", 0.5)
    got, deaf, publisher = [], threading.Event(), Publisher(redis.url)
    consumer = consuming.Consumer(redis.url, "classify", got.extend)
    consumer.start()
    publisher.send([("classify", TaskRef(1, 1))])
    until(lambda: got)
    inner = consumer._worker.consumer
    inner.call_soon(lambda: (inner.task_consumer.cancel(), deaf.set()))
    assert deaf.wait(60)
    until(lambda: not any(client["cmd"] == "brpop" and "b" in client["flags"] for client in redis.client.client_list()))

    publisher.send([("classify", TaskRef(2, 1))])
    assert redis.client.llen("classify") == 1
    until(lambda: consumer.watch() or len(got) == 2)
    consumer.close()
    publisher.close()
