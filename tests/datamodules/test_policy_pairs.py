import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer

from opecast.data.ranking.policy_tables import VOTE_COLUMNS
from opecast.datamodules.policy_pairs import PolicyPairDataModule
from opecast.lightning_modules.ranker import PolicyRanker


def test_cyclic_and_contradictory_votes_become_labels(example):
    a, b, c, d, *_ = example.policies
    rows = [("cycle", a, b, 1), ("cycle", b, c, 1), ("cycle", c, a, 1)]
    rows += [("mixed", a, b, 1), ("mixed", b, a, 1), ("mixed", a, b, 0), ("mixed", b, a, 1)]
    data = PolicyPairDataModule(*example[:2], votes=pd.DataFrame(rows, columns=VOTE_COLUMNS))
    assert data.spec["workers"] == ["cycle", "mixed"] and data.policies_per_step == 3
    labels, weights = data.crowd.compute_labels(torch.arange(4))
    assert labels[0, :3, :3].tolist() == [[0.5, 1, 0], [0, 0.5, 1], [1, 0, 0.5]]
    assert labels[1, 0, 1] == 0.25 and data.crowd.compute_labels(torch.arange(4), soft=False)[0][1, 0, 1] == 0
    assert weights[:, 0].tolist() == [[0, 0.5, 1, 0], [0, 0.5, 0, 0]]
    assert data.crowd.to("meta").compute_labels(torch.arange(4, device="meta"))[0].is_meta

    deployed = PolicyPairDataModule(
        *example[:2], votes=pd.DataFrame(rows, columns=VOTE_COLUMNS), deployed={a: 0, b: 1, d: 2}
    )
    weights = deployed.crowd.compute_labels(torch.arange(2))[1][:, 0, 1]
    assert weights.tolist() == pytest.approx([1 / 17, 16 / 17, 30])


def test_ranker_learns_the_order_and_the_reversed_worker_from_sparse_votes(example):
    random, returns = np.random.default_rng(0), example.returns
    accuracies = {"first": 0.95, "second": 0.95, "third": 0.95, "fourth": 0.95, "reversed": 0.05}
    votes = [
        (worker, a, b, (returns[a] > returns[b]) == (random.random() < accuracy))
        for worker, accuracy in accuracies.items()
        for a, b in itertools.combinations(returns, 2)
        if random.random() < 0.5
    ]
    data = PolicyPairDataModule(*example[:2], votes=pd.DataFrame(votes, columns=VOTE_COLUMNS), states=8)
    torch.manual_seed(0)
    ranker = PolicyRanker(data.spec, width=16)
    trainer = Trainer(
        max_steps=300, accelerator="cpu", logger=False, enable_checkpointing=False, limit_val_batches=0
    )
    trainer.fit(ranker, data)
    (comparisons,) = trainer.predict(ranker, data)
    assert comparisons.scores.argsort().tolist() == np.argsort(list(returns.values())).tolist()
    assert [worker for worker, slope in ranker.slopes().items() if slope < 0] == ["reversed"]
