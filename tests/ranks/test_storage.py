import multiprocessing
import os
import socket
import socketserver
import subprocess
import threading
import time

import pytest
from scenarios.kit import Samples, train
from torch.utils.data import DataLoader

import unstall
from unstall.capture.sampling.blockers import on_mount, parse_mounts

MOUNTS = """\
1 0 8:1 / / rw - ext4 /dev/sda1 rw
2 1 0:50 / /mnt/my\\040bucket rw shared:1 - fuse.gcsfuse bucket rw
3 1 0:51 / /mnt/home rw - nfs4 server:/home rw
"""


@pytest.mark.parametrize(
    ("path", "kind", "mount"),
    [
        ("/mnt/my bucket/a.jpg", "fuse", "/mnt/my bucket (fuse.gcsfuse)"),
        ("/mnt/home/a.jpg", "network", "/mnt/home (nfs4)"),
        ("/mnt/homework/a.jpg", "disk", "/ (ext4)"),
    ],
)
def test_a_path_is_placed_on_its_mount(path, kind, mount):
    blocker = on_mount(path, parse_mounts(MOUNTS))
    assert (blocker.kind, blocker.mount) == (kind, mount)


def record(tmp_path, read, samples=160, epochs=1):
    with unstall.record(tmp_path / "run") as run:
        train(DataLoader(Samples(samples, read), batch_size=4, num_workers=2), step_ms=2, epochs=epochs)
    report = run.report()
    assert report.findings[0].cause == "sample_io"
    return run, report.storage[0], report.findings[0]


def test_a_slow_server_is_latency_and_files_read_are_counted(tmp_path):
    class Slow(socketserver.BaseRequestHandler):
        def handle(self):
            time.sleep(0.025)
            self.request.sendall(b"x")

    def read(_):
        with socket.create_connection(server.server_address, timeout=60) as connection:
            connection.recv(1)
        for _ in range(3):
            (tmp_path / "sample").read_bytes()

    (tmp_path / "sample").write_bytes(bytes(160_000))
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Slow) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            run, storage, found = record(tmp_path, read, samples=800)  # long beside the start of more workers
        finally:
            server.shutdown()
    assert (storage.places[0].kind, storage.limit) == ("socket", "latency")
    assert storage.opens_per_sample == pytest.approx(3, rel=0.2)
    assert storage.read_per_byte_delivered == pytest.approx(3 * 160_000 / 16, rel=0.3)
    assert found.settings[0].startswith("num_workers")
    assert run.whatif("num_workers=4").speedup > 1.5


def test_a_store_that_serves_one_at_a_time_is_saturated(tmp_path):
    turn = multiprocessing.get_context("fork").Lock()

    def read(_):
        with turn:
            time.sleep(0.025)
        time.sleep(0.001)

    # A worker has the store to itself only as an epoch begins and ends, so one epoch rests on one or two reads.
    run, storage, found = record(tmp_path, read, samples=48, epochs=3)
    assert (storage.limit, found.settings) == ("bandwidth", [])
    assert run.whatif("num_workers=8").speedup < 1.3


def only_waits(_):
    time.sleep(0.01)


def imports(_):
    __import__("pydoc_data.topics")  # half a megabyte
    time.sleep(0.01)


def reads_a_pipe(_):
    subprocess.run(["head", "-c", "500000", "/dev/zero"], capture_output=True, check=True)
    time.sleep(0.01)


def reads_a_socket(_):
    near, far = socket.socketpair()
    with near, far:
        far.sendall(bytes(50_000))
        os.read(near.fileno(), 50_000)
    time.sleep(0.01)


@pytest.mark.parametrize("read", [only_waits, imports, reads_a_pipe, reads_a_socket])
def test_a_dataset_that_opens_no_file_reads_nothing_from_files(tmp_path, read):
    with unstall.record(tmp_path / "run") as run:
        train(DataLoader(Samples(64, read), batch_size=4, num_workers=2), step_ms=2)
    report = run.report()
    assert (report.storage[0].read_bytes_per_s, report.storage[0].opens_per_sample or 0) == (None, 0)
    assert "from files" not in str(report)


def test_a_file_that_stays_open_is_counted_and_imports_are_not(tmp_path):
    def read(index):
        os.pread(file.fileno(), 10_000, 0)
        imports(index)

    (tmp_path / "samples").write_bytes(bytes(10_000))
    with (tmp_path / "samples").open("rb") as file:
        _, storage, _ = record(tmp_path, read, samples=200)
    assert storage.read_per_byte_delivered == pytest.approx(10_000 / 16, rel=0.3)
