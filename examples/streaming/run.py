"""Records the idle gap between epochs, then records again with the report's fix. It contacts only loopback.

Run it with a Python that has unstall and mosaicml-streaming.
"""

import argparse
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from store import serving

SAMPLES = 1536
SAMPLE_BYTES = {"books": 500, "web": 8000, "code": 500}
SHARD_BYTES = 2**20
LATENCY_S = 1.0
CACHE_LIMITS = {"before": "6mb", "after": "13mb"}
UNSTALL = [sys.executable, "-m", "unstall"]


def write_shards(bucket):
    from streaming import MDSWriter

    for source, size in SAMPLE_BYTES.items():
        with MDSWriter(out=str(bucket / source), columns={"text": "bytes"}, size_limit=SHARD_BYTES) as writer:
            for _ in range(SAMPLES):
                writer.write({"text": random.randbytes(size)})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def record(out, cache, cache_limit):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    train = [Path(__file__).with_name("train.py"), "--cache", cache, "--cache-limit", cache_limit]
    command = [*UNSTALL, "run", "--out", out, "--", *torchrun, f"--master-port={free_port()}", *train]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=environment, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(".unstall", time.strftime("streaming-%Y-%m-%dT%H-%M-%S")))
    parser.add_argument("--only", choices=CACHE_LIMITS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, serving(scratch, LATENCY_S) as variables:
        os.environ.update(variables)
        write_shards(Path(scratch, "corpus"))
        for name in [arguments.only] if arguments.only else CACHE_LIMITS:
            print(f"\n== {name}: cache_limit={CACHE_LIMITS[name]} ==", flush=True)
            record(arguments.out / name, Path(scratch, f"cache-{name}"), CACHE_LIMITS[name])


if __name__ == "__main__":
    main()
