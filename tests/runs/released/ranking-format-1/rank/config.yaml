trajectories: log.npz
policies:
- policies
scoring: mean
effort: 0.1
out: rank
seed: 0
accelerator: auto
devices: 1
precision: 32-true
