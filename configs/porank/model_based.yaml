# The dynamics ensemble and its uncertainty-aware rollouts. A log of 100,000 steps needs about 4,000 steps.
# It runs as it is on a small simulated task. For your own data, add:
#   --data.trajectories LOG.hdf5 --data.policies FOLDER [--data.truth RETURNS.csv]
model:
  class_path: opecast.lightning_modules.model_based.ModelBased
  init_args:
    resample_noise: true
    bounded: true
data:
  class_path: opecast.datamodules.trajectories.TrajectoryDataModule
  init_args:
    policy_actions: false
    favour_rare: true
trainer:
  max_steps: 600
  check_val_every_n_epoch: 2
  default_root_dir: runs/model_based
  callbacks:
    - class_path: opecast.callbacks.ranking_quality.RankingQuality
