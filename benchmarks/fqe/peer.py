"""d3rlpy's FQE, one policy at a time. It runs in d3rlpy's own environment: `python THIS INPUTS.pt`.

It prints, for each policy, the seconds spent and the estimated value at every look.
"""

import json
import sys
import time

import d3rlpy
import numpy as np
import torch

torch.set_num_threads(1)
inputs = torch.load(sys.argv[1])
log = {key: values.numpy() for key, values in inputs["log"].items()}
data = d3rlpy.dataset.MDPDataset(**log)
starts = np.stack([episode.observations[0] for episode in data.episodes])
curves = []
for weights in inputs["policies"]:
    d3rlpy.seed(0)
    policy = d3rlpy.algos.TD3Config().create()
    policy.build_with_dataset(data)
    torch.nn.utils.vector_to_parameters(weights, policy.impl.policy.parameters())
    fqe = d3rlpy.ope.FQE(policy, d3rlpy.ope.FQEConfig(**inputs["settings"]))
    fqe.build_with_dataset(data)
    curve, seconds = [], 0.0
    for _ in range(inputs["evaluation_count"]):
        start = time.process_time()
        for _ in range(inputs["evaluation_interval"]):
            fqe.update(data.sample_transition_batch(fqe.batch_size))
        seconds += time.process_time() - start
        curve.append((seconds, float(fqe.predict_value(starts, policy.predict(starts)).mean())))
    curves.append(curve)
print(json.dumps(curves))
