"""Training the models of a log, learning the policy, and publishing both it and its assessment."""

from dataclasses import replace

import numpy as np

from opecast.data.bandit.columns import Columns
from opecast.data.bandit.log import BanditLog
from opecast.data.bandit.policy_actions import ActionValues, describe_omitted_actions
from opecast.estimation.bandit.screening import screen_log
from opecast.estimation.learning.description import summarize_policy
from opecast.estimation.learning.learner import Learner
from opecast.estimation.learning.network import PolicyNetwork
from opecast.estimation.learning.policy import FlexibleScorer, LearnedPolicy, TreeScorer
from opecast.estimation.learning.records import TARGET_NAME, Constraints, LearnSummary
from opecast.estimation.learning.valuation import (
    LearnedPolicyAssessor,
    build_candidate_target,
    build_learning_data,
)
from opecast.report.learn_result import POLICY_FILE, Learning
from opecast.runs.options import RunOptions
from opecast.runs.policy_file import encode_policy
from opecast.runs.run import Run
from opecast.workflows.assess.models import Models, fit_models
from opecast.workflows.assess.pipeline import publish_assessment
from opecast.workflows.settings import ModelSettings


def run_learning(
    log: BanditLog,
    candidates: np.ndarray,
    actions: ActionValues,
    constraints: Constraints,
    columns: Columns,
    settings: ModelSettings,
    options: RunOptions,
) -> Learning:
    """Learn a policy over the action codes `candidates`, which the user's table spells as `actions`."""
    # The models predict every action that a target may take.
    uniform = build_candidate_target(log, candidates, np.array(1 / len(candidates)))
    log = replace(log, targets={**log.targets, TARGET_NAME: uniform})
    stored = {**columns.settings(), **settings.settings(), **constraints._asdict()}
    with Run("learn", options, stored, log.compute_digests(), extra_outputs=[POLICY_FILE]) as run:
        screening = screen_log(log, columns.context, options.seed)
        models, screened = fit_models(run, screening, settings), screening.log
        # A cluster can be a person, and a column that the screening added is not in the user's new rows.
        cluster = None if screened.cluster_codes is None else screened.cluster
        readable = [
            name for name in models.encoding.contexts.columns if name in log.features and name != cluster
        ]
        network, contexts = _build_network(models, readable, candidates)
        data = build_learning_data(screened, models, models.data.folds, readable, contexts)
        learner = Learner(data, network.predict_means, constraints, options.seed)
        leaves, allocation, *_ = learner.policies
        scorer = TreeScorer(leaves) if leaves else FlexibleScorer(network, learner.rule)
        policy = LearnedPolicy(scorer, allocation, actions, columns.decimal, columns.date_order)

        valuation = LearnedPolicyAssessor(screening, models, learner, options.seed)
        summary, labels = valuation.assessor.summary, [(log.labels or ())[code] for code in candidates]
        notes = [*summary.notes, *describe_omitted_actions(log, candidates)]
        if cluster in log.features:
            notes.append(
                f"The policy does not read the cluster column {cluster!r}, which may identify people."
            )
        record = LearnSummary(
            **vars(replace(summary, notes=notes)),
            policy=summarize_policy(learner, screened, labels, policy.columns),
            gain_curve=valuation.estimate_gain_curve(),
        )
        result = Learning(record, valuation.assessor.rows, models, policy)
        if run.recorder:
            with run.recorder.directory.write(POLICY_FILE) as temporary_path:
                temporary_path.write_bytes(encode_policy(policy))
        publish_assessment(run, result)
    return result


def _build_network(
    models: Models, columns: list[str], candidates: np.ndarray
) -> tuple[PolicyNetwork, np.ndarray]:
    """Return the network that reads only `columns`, and the log's contexts as its encoder lays them out."""
    encoding, contexts, parts = models.encoding, models.data.contexts, models.encoding.contexts.parts
    is_read = np.repeat([part.column in columns for part in parts], [part.size for part in parts]).astype(
        bool
    )
    state = models.ensemble.best.state_dict()
    network = PolicyNetwork(
        encoder=replace(
            encoding.contexts, parts=[part for part in parts if part.column in columns], notes=[]
        ),
        hidden=list(models.ensemble.hparams["hidden"]),
        state={
            name: tensor.cpu().clone() for name, tensor in state.items() if not name.startswith("parts.1.")
        },
        fixed_inputs=np.where(is_read, np.nan, contexts.mean(0)).astype(np.float32),
        action_inputs=encoding.build_action_table()[models.data.encode_actions(candidates)],
        is_logit=encoding.base_rate is not None,
        scale=models.screening.log.objective.sign * encoding.reward_scaler[1],
    )
    return network, contexts if is_read.all() else contexts[:, is_read]
