import celery
import pytest

from shunter import Client
from shunter.workers.runtime.worker import WorkerThread
from tests.support import servers


@pytest.fixture
def rabbitmq():
    server = servers.RabbitMQ()
    yield server
    server.remove()


@pytest.fixture
def app(redis):
    """A producer's or an operator's own Celery app."""
    with celery.Celery(broker=redis.url, backend=redis.url, set_as_current=False) as celery_app:
        yield celery_app


@pytest.fixture
def served(project, redis, monkeypatch):
    """Run one Celery worker in this process, on Redis, for all the queues. Yield a client for it."""
    monkeypatch.chdir(project.folder)
    with Client(broker_url=redis.url) as client:
        deployment = client._deployment
        worker = WorkerThread(deployment.settings, deployment.config, deployment.database)
        worker.start(["classify", "learn", "model.small", "model.large"])
        yield client
        worker.stop(10)
