import pytest
import torch


@pytest.fixture
def threads():
    """Sets torch's thread count until the test ends."""
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)
