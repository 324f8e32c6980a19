"""Off-policy evaluation: what a new policy is worth, which candidate is best, and whether logs can tell."""

import lazy_loader

# Names load on first use, so that `--help` and input errors never wait for torch or Lightning.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "data.bandit.columns": ["Always"],
        "data.sequential.sources": ["read_trajectories"],
        "policies.formats.native": ["save_policy"],
        "runs.checkpoints": ["load_checkpoint"],
        "runs.policy_loading": ["load_policy"],
        "utilities.errors": ["InputError"],
        "workflows.assess.api": ["assess"],
        "workflows.collect.api": ["collect"],
        "workflows.compare.api": ["compare"],
        "workflows.demo.api": ["demo"],
        "workflows.learn.api": ["learn"],
        "workflows.monitor.api": ["monitor"],
        "workflows.preferences.api": ["preferences"],
        "workflows.rank.api": ["rank"],
        "workflows.rollout.api": ["rollout"],
        "workflows.transplant.api": ["transplant"],
    },
)
