import pytest

import unstall


@pytest.fixture
def report_of(tmp_path):
    """For a trace, or the bytes of a file."""

    def report(trace):
        path = tmp_path / "trace.json"
        path.write_bytes(trace if isinstance(trace, bytes) else trace.text().encode())
        return unstall.load(path).report()

    return report
