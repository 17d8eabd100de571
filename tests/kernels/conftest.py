import pytest
import torch

from kernel_interpreter import quick_interpreter


@pytest.fixture(autouse=True)
def seeded_and_quick():
    torch.manual_seed(0)
    with quick_interpreter():
        yield
