# The paper's own architecture: 100 plain mixture density networks, on a log simulated from the Diabetes data.
trainer:
  default_root_dir: runs/paper
  max_steps: 3000
  callbacks:
    - class_path: opecast.callbacks.uncertainty.UncertaintyDecomposition
model:
  class_path: opecast.lightning_modules.reward_ensemble.RewardEnsemble
  init_args:
    plain: true
    members: 100
    hidden: [64, 64]
    components: 3
    learning_rate: 0.001
    weight_decay: 0.0
data:
  class_path: opecast.datamodules.logged_sources.SupervisedDataModule
  init_args:
    source: diabetes
