"""A bucket on loopback that is slow to answer: as much of S3 as downloading takes."""

import contextlib
import functools
import http.server
import threading
import time


class _SlowFiles(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if not self.path.endswith("index.json"):
            time.sleep(self.server.latency_s)
        with contextlib.suppress(ConnectionError):  # a job may end while it downloads
            super().do_GET()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, latency_s):
    """Serves each folder in `folder` as a bucket. Gives the variables that send boto3 here, and nowhere else."""
    handler = functools.partial(_SlowFiles, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.latency_s = latency_s
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "S3_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
                "AWS_ACCESS_KEY_ID": "example",
                "AWS_SECRET_ACCESS_KEY": "example",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "NO_GCE_CHECK": "true",
                "HF_HUB_OFFLINE": "1",
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.shutdown()
