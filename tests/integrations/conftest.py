"""These tests need the real libraries, so only `make test-integrations` collects them."""

import os

import pytest

collect_ignore_glob = [] if os.environ.get("UNSTALL_INTEGRATIONS") else ["*"]

NO_CONTACT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, on Linux too
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "USE_HUB_KERNELS": "NO",
    "GLOO_SOCKET_IFNAME": "lo",
    "SPARK_LOCAL_IP": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    # Without this file Ray's head asks the clouds' metadata addresses, whatever the opt-out says.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    for name, value in {**NO_CONTACT, "HOME": str(home)}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.chdir(tmp_path)
