import os
from unittest import mock

import pytest
import torch
from hypothesis import settings

from slimgrad.methods.registry import METHODS

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=80, database=None)
settings.load_profile("quick")
os.environ["DS_ACCELERATOR"] = "cpu"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def forget_registered_methods():
    with mock.patch.dict(METHODS):
        yield
