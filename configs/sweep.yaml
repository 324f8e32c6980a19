# wandb sweep configs/sweep.yaml. Each trial gets its own subdirectory of default_root_dir.
project: opecast
program: train.py
method: bayes
metric:
  name: fit/held_out_loss
  goal: minimize
parameters:
  model.init_args.learning_rate:
    distribution: log_uniform_values
    min: 0.0003
    max: 0.02
  model.init_args.components:
    values: [3, 5, 10]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - fit
  - --config=configs/datacope/diabetes.yaml
  - --config=configs/wandb.yaml
  - --trainer.default_root_dir=runs/sweep
  - ${args}
