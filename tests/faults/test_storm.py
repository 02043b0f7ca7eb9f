"""The short storm. `python -m benchmarks.storm` is the long one."""

from tests.support import servers
from tests.support.storm import Storm


def test_nothing_is_lost_or_paid_for_twice_embedded(project):
    figures, broken = Storm(project, seed=1, lease_s=3).run(500, at_once=(2,))
    assert (broken, figures["in flight at a kill or freeze"] > 0) == ([], True), figures


def test_nothing_is_lost_or_paid_for_twice_on_redis_and_postgresql(project, redis):
    postgresql = servers.PostgreSQL()  # Its own, since it will crash.
    project.environment |= {"SHUNTER_DATABASE_URL": postgresql.new_database(), "SHUNTER_BROKER_URL": redis.url}
    try:
        figures, broken = Storm(project, 1, 3, postgresql, redis).run(900, at_once=(3,))
    finally:
        postgresql.remove()
    assert (broken, figures["in flight at a kill or freeze"] > 0) == ([], True), figures
