import pytest
import torch

from opecast.metrics.ranking import RegretAtK, Spearman


@pytest.mark.parametrize(("metric_class", "expected"), [(Spearman, -0.5), (RegretAtK, 1.0)])
def test_forward_and_update_agree_on_a_repeated_policy_id(metric_class, expected):
    batches = [([0, 1, 2], [9.0, 2, 3], [1.0, 2, 3]), ([0, 0], [1.0, 0], [1.0, 1])]
    for method in ("forward", "update"):
        metric = metric_class(3)
        for batch in batches:
            getattr(metric, method)(*map(torch.tensor, batch))
        assert metric.compute().item() == pytest.approx(expected)
