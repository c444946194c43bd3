import pytest
import torch
from torch import nn

import dpaudit


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.aux = nn.Linear(3, 2), nn.Linear(3, 5)

    def forward(self, x):
        return self.aux(x) if self.training else self.head(x)


def test_the_table_shows_each_layer_in_its_own_mode():
    model = nn.ModuleDict(dict(trained=TwoHeads(), frozen=TwoHeads().eval()))
    model.forward = lambda x: (model.trained(x), model.frozen(x))
    layers = dpaudit.audit(model, torch.randn(6, 3), replicas=2, layers=True).layers
    assert [layer.output_shape for layer in layers if layer.kind == "TwoHeads"] == [(3, 5), (3, 2)]
    assert (model.trained.training, model.frozen.training) == (True, False)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_that_cannot_be_copied_gets_its_table_and_keeps_its_hooks():
    model = nn.utils.weight_norm(nn.Linear(3, 2))
    report = dpaudit.audit(model, torch.randn(6, 3), layers=True)
    assert report.layers[0].output_shape == (3, 2) and not report.not_checked
    assert (len(model._forward_pre_hooks), len(model._forward_hooks)) == (1, 0)
