import psutil
import pytest

from unstall.monitor.processes import Family


class Host:
    """Stands in for psutil. `parents` holds the running processes."""

    def __init__(self):
        self.parents, self.asked = {1: 0, 10: 1, 50: 1}, []

    def process(self, pid):
        host = self

        class Process:
            def ppid(self):
                host.asked.append(pid)
                if host.parents[pid] is None:
                    raise psutil.NoSuchProcess(pid)
                return host.parents[pid]

        Process.pid = pid
        return Process()


@pytest.fixture
def host(monkeypatch):
    host = Host()
    monkeypatch.setattr(psutil, "pids", lambda: list(host.parents))
    monkeypatch.setattr(psutil, "Process", host.process)
    return host


def pids(family):
    return {process.pid for process in family.members()}


def test_descendants_are_found_in_any_order_of_their_ids(host):
    host.parents |= {30: 10, 20: 30, 51: 50, 60: None}
    assert pids(Family(10)) == {10, 20, 30}


def test_members_come_and_go_and_a_known_process_is_not_asked_again(host):
    family = Family(10)
    assert pids(family) == {10}
    host.asked.clear()
    host.parents[11] = 10
    assert pids(family) == {10, 11}
    del host.parents[11]
    assert pids(family) == {10}
    assert host.asked == [11]


def test_an_id_that_a_stranger_takes_over_is_no_member(host):
    family = Family(10)
    host.parents[11] = 10
    assert pids(family) == {10, 11}
    del host.parents[11]
    family.members()
    host.parents[11] = 50
    assert pids(family) == {10}
