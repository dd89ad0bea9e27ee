import os

# They build environments of their own, which takes minutes: `make test-install`.
collect_ignore_glob = [] if os.environ.get("TEST_INSTALL") else ["test_*.py"]
