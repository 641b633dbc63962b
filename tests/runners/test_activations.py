import gc

import torch
from torch import nn

from slimgrad.runners.activations import _models_of


def test_a_model_is_found_after_the_script_has_frozen_the_collector():
    model = nn.Sequential(nn.Linear(4, 4))
    gc.freeze()
    model.append(nn.Linear(4, 2))
    assert _models_of(torch.optim.SGD(model.parameters())) == [model]
    assert gc.get_freeze_count()
