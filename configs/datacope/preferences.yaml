# A preference ensemble on simulated pairs. For your own, use PreferenceFiles with `files: [pairs.jsonl]`.
model:
  class_path: opecast.lightning_modules.preference_ensemble.PreferenceEnsemble
  init_args:
    members: 50
data:
  class_path: opecast.datamodules.preferences.SimulatedPreferences
  init_args:
    count: 1000
trainer:
  max_steps: 1000
  default_root_dir: runs/preferences
  callbacks:
    - class_path: opecast.callbacks.uncertainty.UncertaintyDecomposition
