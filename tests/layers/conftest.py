import pytest
import torch
from support.fixtures import no_hook_is_left_installed, recorded  # noqa: F401


@pytest.fixture(autouse=True)
def one_thread():
    """On a loaded machine, torch's threads spin waiting for one another."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
