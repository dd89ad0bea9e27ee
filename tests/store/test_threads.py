"""A job that starts a thread for each step."""

from unstall.store import format as fmt
from unstall.store import notes
from unstall.store.reader import read_run
from unstall.store.tables import STEPS
from unstall.store.writer import Writer
from unstall.timeline import facts


def writer_in(folder):
    return Writer(str(folder), notes.Process("host", 1, 0, 0.0), 0)


def test_an_ended_thread_is_forgotten_once_its_rows_are_written(tmp_path):
    writer = writer_in(tmp_path)
    alive, ended = writer.stream(1), writer.stream(2)
    ended.add(STEPS, 5, False)
    for _ in range(4):
        writer.forget_threads(keeping={1})
        writer.flush()
    assert (writer.stream(1) is alive, writer.stream(2) is ended) == (True, False)
    assert len(read_run(tmp_path).logs[0].rows(STEPS, 2)) == 1


def test_a_quiet_threads_last_rows_are_kept(tmp_path):
    writer = writer_in(tmp_path)
    quiet = writer.stream(2)
    for _ in range(3):
        writer.flush()
    quiet.add(STEPS, 5, False)
    writer.forget_threads(keeping=())
    writer.flush()
    assert len(read_run(tmp_path).logs[0].rows(STEPS, 2)) == 1


def test_threads_past_the_readers_limit_do_not_cost_the_trainer_its_recording(tmp_path, monkeypatch):
    monkeypatch.setattr(fmt, "MAX_THREADS", 5)
    writer = writer_in(tmp_path)
    for step in range(20):
        for thread in (1, 100 + step):
            writer.stream(thread).add(STEPS, step, False)
        writer.flush()
    writer.stream(0).add(STEPS, 20, False)
    writer.flush()
    recording = read_run(tmp_path)
    assert (recording.damage, len(recording.logs[0].rows(STEPS, 1))) == ([], 20)
    assert [note.probe for note in recording.logs[0].notes(facts.Problem)] == ["threads"]
