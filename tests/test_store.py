import sqlite3
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from sctnode.config.errors import SctError
from sctnode.node.states import State
from sctnode.node.store import MAX_CONVERSION_ATTEMPTS, Series, Store

DESTINATIONS = ("A", "B")


def state(store):
    return store.jobs()[0]["state"]


class OneStudy(RuleBasedStateMachine):
    """Instances, conversions, sends and crashes in any order. The CT is named by its files."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.store = Store(Path(self.folder.name))
        self.files, self.sent, self.converting = set(), [], None
        self.receive("0")

    @rule(file=st.sampled_from("0123"))
    def receive(self, file):
        self.store.add_instance("1.2", "ID", "PACS", file)
        self.files.add(file)

    @precondition(lambda self: not self.converting)
    @rule()
    def start_converting(self):
        self.converting = self.store.start_conversion(quiet_seconds=0)

    @precondition(lambda self: self.converting)
    @rule()
    def finish_converting(self):
        (job_id, files), self.converting = self.converting, None
        ct = "".join(sorted(path.name for path in files))
        waiting = set(DESTINATIONS) - self.store.destinations_served(job_id, ct)
        self.store.queue_ct(job_id, ct, dict.fromkeys(waiting, Series(ct, ct)))

    @rule(destination=st.sampled_from(DESTINATIONS))
    def send(self, destination):
        if delivery := self.store.due_delivery(destination):
            assert set(delivery.folder) == self.files, "a CT of part of the study went out"
            self.sent.append((destination, delivery.folder))
            self.store.delivery_succeeded(delivery, "")

    @rule()
    def crash(self):
        self.store.close()
        self.store, self.converting = Store(Path(self.folder.name)), None
        self.store.resume()

    @invariant()
    def nothing_is_sent_twice(self):
        assert len(set(self.sent)) == len(self.sent)

    def teardown(self):
        self.crash()
        self.receive("0")
        self.start_converting()
        if self.converting:
            self.finish_converting()
        for destination in DESTINATIONS:
            self.send(destination)
            assert (destination, "".join(sorted(self.files))) in self.sent
        assert state(self.store) == State.DELIVERED
        self.store.close()
        self.folder.cleanup()


TestOneStudy = OneStudy.TestCase
TestOneStudy.settings = settings(max_examples=25, stateful_step_count=30)


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    store.add_instance("1.2", "ID", "PACS", "file")
    return store


def test_a_study_waits_until_it_is_quiet(store):
    assert store.start_conversion(quiet_seconds=60) is None
    assert store.start_conversion(quiet_seconds=0) == (1, [store.data_dir / "file"])


def test_a_study_that_keeps_killing_the_node_fails_until_it_is_pushed_again(store):
    for _ in range(MAX_CONVERSION_ATTEMPTS):
        assert store.start_conversion(0)
        store.resume()
    assert store.start_conversion(0) is None
    assert state(store) == State.FAILED
    store.add_instance("1.2", "ID", "PACS", "file")
    assert store.start_conversion(0)


def test_a_failed_send_waits_and_delays_no_other_destination(store):
    store.start_conversion(0)
    store.queue_ct(1, "ct", dict.fromkeys(DESTINATIONS, Series("1.3", "folder")))
    store.delivery_failed(store.due_delivery("A")._replace(attempts=10), "down")
    assert store.due_delivery("A") is None
    store.delivery_succeeded(store.due_delivery("B"), "")
    assert state(store) == State.SENDING


def test_a_step_outside_the_state_machine_is_an_error(store):
    store.start_conversion(0)
    with pytest.raises(ValueError, match="from converting to delivered"):
        store.end_without_ct(1, State.DELIVERED, "")


def test_a_queue_from_a_newer_release_is_refused(store):
    sqlite3.connect(store.data_dir / "queue.sqlite").execute("PRAGMA user_version = 2")
    with pytest.raises(SctError, match="newer"):
        Store(store.data_dir)
