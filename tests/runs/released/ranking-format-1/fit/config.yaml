seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  logger: false
  callbacks:
  - class_path: opecast.callbacks.ranking_quality.RankingQuality
    init_args:
      ks:
      - 1
      - 3
  fast_dev_run: false
  max_steps: 5
  overfit_batches: 0.0
  check_val_every_n_epoch: 2
  num_sanity_val_steps: 0
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  inference_mode: false
  use_distributed_sampler: false
  detect_anomaly: false
  barebones: false
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: fit
  enable_autolog_hparams: true
model:
  class_path: opecast.lightning_modules.model_based.ModelBased
  init_args:
    seeds: 1
    ensemble: 3
    width: 8
    depth: 4
    rollouts: 30
    distrust: 0.003
    learning_rate: 0.02
    muon_rate: 0.08
    weight_decay: 0.05
data:
  class_path: opecast.datamodules.trajectories.TrajectoryDataModule
  init_args:
    trajectories: log.npz
    policies: policies
    batch_size: 512
    policy_actions: false
    favour_rare: true
    seed: 0
    steps_per_epoch: 100
