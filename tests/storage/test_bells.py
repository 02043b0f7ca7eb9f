import gc
import os
import threading

from shunter.storage.database import Database
from tests.support.servers import until


def test_a_ring_wakes_those_who_listen_for_its_topic_through_another_connection(database, database_url, tmp_path):
    wanted, other, last = threading.Event(), threading.Event(), threading.Event()
    ringer, bells = Database.open(database_url, tmp_path), database.bells
    with bells.listening("model.é", wanted.set), bells.listening("model", other.set), bells.listening("z", last.set):
        until(lambda: ringer.bells.ring(*map(str, range(2000)), "model.é", "z") or last.is_set())
    ringer.close()
    assert (wanted.is_set(), other.is_set()) == (True, False)


def test_of_two_who_listen_for_one_topic_the_one_who_stays_is_woken(database):
    rung = threading.Event()
    with database.bells.listening("work", rung.set):
        with database.bells.listening("work", threading.Event().set):
            pass
        assert until(lambda: database.bells.ring("work") or rung.is_set())


def test_no_pipe_outlasts_its_listener(tmp_path):
    database, folder = Database.open(None, tmp_path), tmp_path / "shunter.db-bells"
    with database.bells.listening("work", lambda: None):
        until(lambda: list(folder.glob("*.pipe")))
    os.mkfifo(folder / "killed.pipe")
    database.bells.ring("work")
    database.close()
    assert not list(folder.iterdir())


def test_a_database_that_is_dropped_unclosed_leaves_no_listener(database_url, tmp_path):
    before, rung = set(threading.enumerate()), threading.Event()
    database = Database.open(database_url, tmp_path)
    with database.bells.listening("work", rung.set):
        until(lambda bells=database.bells: bells.ring("work") or rung.is_set())
    (listener,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "the bells")
    del database
    gc.collect()
    assert until(lambda: not listener.is_alive())
