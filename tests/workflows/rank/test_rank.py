import itertools
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

import opecast
from opecast.cli import main
from opecast.data.point_mass import controller, point_mass
from opecast.data.ranking.policy_tables import VOTE_COLUMNS
from opecast.data.ranking.task import choose_objective, ends_before_horizon
from opecast.data.sequential.trajectories import from_arrays
from opecast.datamodules.trajectories import TrajectoryDataModule
from opecast.estimation.results import Verdict
from opecast.lightning_modules.model_based import ModelBased
from opecast.policies.formats.native import save_policy
from opecast.report.rank import Ranking

QUICK = {"effort": 0.02}
KINDS = {"model", "cautious_model", "kernel", "lstd", "iw"}
CONFIGS = sorted((Path(__file__).parents[3] / "configs" / "porank").glob("*.yaml"))


@pytest.fixture(scope="module")
def files(example, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    with h5py.File(directory / "log.hdf5", "w") as file:
        file.update(example.trajectories)
    for name, policy in example.policies.items():
        save_policy(policy, directory / "policies" / f"{name}.safetensors")
    pd.Series(example.returns, name="return").rename_axis("policy").to_csv(directory / "truth.csv")
    return directory


def run_rank(files, out, *flags):
    main(["rank", str(files / "log.hdf5"), str(files / "policies"), "--out", str(out), *map(str, flags)])
    return json.loads((out / "summary.json").read_text())


def get_order(summary):
    return [row["policy"] for row in summary["ranking"]]


@pytest.fixture(scope="module")
def reranked(trained, example):
    return opecast.rank(*example[:2], ranker=trained[0])


@pytest.fixture(scope="module")
def trained(files, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    return out, run_rank(files, out, "--effort", 0.4)


def test_a_full_ranking_with_no_simulator_and_no_truth(trained, example):
    out, summary = trained
    assert get_order(summary) == sorted(example.returns, key=example.returns.get, reverse=True)
    assert set(summary["workers"]) == KINDS
    assert summary["workers"]["model"] == pytest.approx(example.returns, rel=0.15)
    for row in summary["ranking"]:
        assert row["value"] == pytest.approx(example.returns[row["policy"]], rel=0.1)
        assert row["interval"][0] < example.returns[row["policy"]] < row["interval"][1]
    assert sum(row["probability_of_best"] for row in summary["ranking"]) == pytest.approx(1)
    assert summary["logging_policy"]["value"] == pytest.approx(example.trajectories["rewards"].sum() / 100)
    assert {"markov", "logger_return", "step_error"} <= {check["name"] for check in summary["checks"]}
    assert summary["spearman"] is None and summary["regret@1"] is None
    assert (
        summary["verdict"] == "reliable"
        and summary["shortlist"][0] == "gain_2"
        and len(summary["shortlist"]) < 4
    )
    assert np.add(summary["wins"], np.transpose(summary["wins"])) == pytest.approx(1)
    report = (out / "report.html").read_text()
    assert "unavailable" in report and summary["assumptions"][1] in report
    assert "undiscounted return over 30 steps" in report


def test_unsupported_ranking_names_no_winner(reranked):
    result = Ranking(replace(reranked.record, verdict=Verdict.UNSUPPORTED))
    for text in (result.render_html(), " ".join(result.remarks())):
        assert "does not support an order" in text and "Shortlist" not in text


def test_truth_does_not_change_ranking(trained, files):
    out, before = trained
    after = run_rank(files, out, "--effort", 0.4, "--truth", files / "truth.csv")
    assert [row["score"] for row in after["ranking"]] == [row["score"] for row in before["ranking"]]
    assert (after["spearman"], after["regret@1"]) == (pytest.approx(1), 0)
    assert after["reliability"]["model"]["spearman"] > 0.9


def test_rank_aggregation_scores_the_same_comparisons(trained, files, tmp_path, capsys):
    out, before = trained
    with pytest.raises(SystemExit):
        run_rank(files, out, "--effort", 0.4, "--scoring", "aggregate")
    assert "scoring was 'mean'" in capsys.readouterr().err
    after = run_rank(files, tmp_path, "--ranker", out, "--scoring", "aggregate")
    assert get_order(after) == get_order(before)
    assert sum(row["score"] for row in after["ranking"]) == pytest.approx(0, abs=1e-6)


def test_a_saved_ranker_orders_unseen_policies_without_training(trained, example, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.Trainer.fit", None)
    unseen = {str(gain): controller(gain) for gain in (0.1, 1.4, -0.5, 0.35, 0.7)}
    result = opecast.rank(example.trajectories, unseen, ranker=trained[0], out=tmp_path)
    assert result.order == ["1.4", "0.7", "0.35", "0.1", "-0.5"]
    assert not any("another log" in reason for reason in result.summary["reasons"])


def test_saved_ranker_refuses_another_task_and_is_uncertain_on_another_log(trained, example, mdp):
    with pytest.raises(opecast.InputError, match="observation size 2, but here it is 3"):
        opecast.rank(mdp.log(10), mdp.policies(), ranker=trained[0])
    with pytest.raises(opecast.InputError, match="horizon 30, but here it is 5"):
        opecast.rank(example.trajectories, example.policies, ranker=trained[0], horizon=5)
    summary = opecast.rank(point_mass(seed=1).trajectories, example.policies, ranker=trained[0]).summary
    assert summary["verdict"] != "reliable" and any("another log" in reason for reason in summary["reasons"])


def test_user_estimates_and_votes_join_the_crowd(example, tmp_path):
    table = pd.DataFrame({"oracle": example.returns}).rename_axis("policy")
    table = table.assign(reversed=-table["oracle"], broken=[np.nan, np.inf, 1, 1, 1, 1], twin=table["oracle"])
    table.to_csv(tmp_path / "own.csv")
    votes = [
        (worker, first, second, (example.returns[first] > example.returns[second]) == is_correct)
        for worker, is_correct in (("ann@example.org", True), ("bob@example.org", False))
        for first, second in list(itertools.combinations(example.returns, 2))[is_correct::2]
    ]
    votes = pd.DataFrame([*votes, ("ann@example.org", "gain_0", "gain_9", True)], columns=VOTE_COLUMNS)
    out = tmp_path / "out"
    result = opecast.rank(*example[:2], estimates=tmp_path / "own.csv", votes=votes, effort=0.4, out=out)
    summary, slopes = result.summary, result.workers().set_index("worker")["slope"]
    assert summary["workers"]["oracle"] == pytest.approx(example.returns)
    assert slopes["reversed"] < 0 < 1 < slopes["oracle"]
    assert slopes["bob@example.org"] < 0 < 1 < slopes["ann@example.org"]
    assert not {"broken", "ann@example.org"} & summary["workers"].keys()
    for phrase in (
        "broken was dropped",
        "1 of 16 votes name a policy that was not given",
        "count in reverse",
    ):
        assert any(phrase in reason for reason in summary["reasons"])
    assert result.order[-1] == "gain_-0.3"
    assert "example.org" not in result.render_html(redact=True)
    assert b"example.org" not in (out / "checkpoints/ranker/last.ckpt").read_bytes()
    assert opecast.rank(*example[:2], ranker=out, effort=0.4).order == result.order
    with pytest.raises(opecast.InputError, match="needs its dynamics model"):
        opecast.rank(*example[:2], ranker=out / "checkpoints/ranker/last.ckpt")
    with pytest.raises(opecast.InputError, match="the votes"):
        opecast.rank(*example[:2], estimates=tmp_path / "own.csv", votes=votes[1:], effort=0.4, out=out)


def test_invalid_policies_are_named_and_the_others_keep_their_order(trained, example):
    invalid = {
        "huge": lambda states: torch.full((len(states), 1), 1e30),
        "undefined": lambda states: states[:, :1].log(),
    }
    result = opecast.rank(example.trajectories, invalid | example.policies, ranker=trained[0])
    assert result.order == get_order(trained[1])
    assert list(result.summary["excluded"]) == ["huge", "undefined"]
    assert "huge was left out: it returns an action of size 1e+30" in repr(result)


def test_equal_policies_are_tied(trained, example):
    policies = {"first": controller(1.0), "worse": controller(0.0), "copy": controller(1.0)}
    result = opecast.rank(example.trajectories, policies, ranker=trained[0])
    assert result.summary["tied"] == [["first", "copy"]] == [result.summary["shortlist"]]
    assert [row.rank_interval for row in result.record.ranking] == [(1, 2), (1, 2), (3, 3)]
    assert "first and copy are tied" in repr(result) and result.summary["verdict"] == "reliable"


def test_policies_within_noise_are_both_shortlisted(trained, example):
    policies = {"first": controller(1.0), "second": controller(1.002, log_std=-1.97)}
    result = opecast.rank(example.trajectories, policies, ranker=trained[0])
    assert set(result.summary["shortlist"]) == set(policies) and result.summary["verdict"] != "reliable"


def test_a_built_in_worker_that_diverges_is_dropped(example, monkeypatch):
    member_losses = ModelBased.member_losses
    monkeypatch.setattr(ModelBased, "member_losses", lambda *args: member_losses(*args) * torch.nan)
    summary = opecast.rank(example.trajectories, example.policies, **QUICK).summary
    assert set(summary["dropped"]) == {"model"}
    assert len(summary["workers"]) == 3 and summary["ranking"][0]["policy"] == "gain_2"
    assert all(
        row["interval"][0] <= example.returns[row["policy"]] <= row["interval"][1]
        for row in summary["ranking"]
    )
    assert summary["verdict"] != "reliable"
    json.dumps(summary, allow_nan=False)


def test_deployed_returns_outweigh_the_workers(example):
    negated = {name: -example.returns[name] for name in ("gain_0", "gain_0.5", "gain_2")}
    order = opecast.rank(example.trajectories, example.policies, deployed=negated, effort=0.05).order
    assert [name for name in order if name in negated] == ["gain_0", "gain_0.5", "gain_2"]


def test_discrete_actions_with_early_termination(mdp):
    greedy = {
        "never": lambda states: torch.zeros(len(states)),
        "always": lambda states: torch.ones(len(states)),
    }
    result = opecast.rank(mdp.log(300), mdp.policies() | greedy, discount=0.8, effort=0.2)
    assert result.order == ["always", "bold", "timid", "never"]


@pytest.mark.parametrize("with_next", [True, False])
def test_every_worker_runs_on_episodes_of_lengths_1_3_and_7(with_next, tmp_path):
    random = np.random.default_rng(0)
    states = random.normal(size=(12, 2))
    log = {"observations": states[:-1], "actions": random.normal(size=(11, 1)), "rewards": random.random(11)}
    log |= {"terminals": np.arange(11) == 3, "timeouts": np.isin(np.arange(11), [0, 10])}
    name = "<b>$x$</b>"
    policies = {name: torch.nn.Linear(2, 1)}
    summary = opecast.rank(
        log | {"next_observations": states[1:]} if with_next else log, policies, out=tmp_path, **QUICK
    ).summary
    assert (
        set(summary["workers"]) == KINDS and summary["verdict"] != "reliable" and summary["agreement"] is None
    )
    (row,) = summary["ranking"]
    assert row["interval"][0] <= row["value"] <= row["interval"][1] and row["probability_of_best"] == 1
    report = (tmp_path / "report.html").read_text()
    assert name not in report and "is the only policy" in report


def test_the_checkpoint_alone_reproduces_estimates_far_from_the_origin(example, tmp_path):
    log = dict(example.trajectories)
    log |= {key: log[key] + 1000 for key in ("observations", "next_observations")} | {
        "actions": 2 * log["actions"]
    }
    policies = {
        str(gain): lambda states, gain=gain: 2 * (gain * (1000 - states[:, :1])).tanh() for gain in (-0.3, 1)
    }
    result = opecast.rank(log, policies, out=tmp_path, precision="32-true", effort=0.1)
    again = opecast.rank(log, policies, ranker=tmp_path, precision="32-true", effort=0.1)
    assert result.order == again.order == ["1", "-0.3"]
    for worker, estimates in again.summary["workers"].items():
        assert estimates == pytest.approx(result.summary["workers"][worker], rel=1e-3)
    model = opecast.load_checkpoint(tmp_path / "checkpoints" / "dynamics" / "last.ckpt")
    assert model.observations(torch.tensor(log["observations"])).mean().abs() < 0.01


def test_a_d4rl_file_shows_normalised_scores(public_data):
    policies = sorted((public_data / "policies" / "dope" / "halfcheetah").glob("*online_[01].pkl"))
    truth = {"halfcheetah_online_0": -280.178953, "halfcheetah_online_1": 12135.0}
    result = opecast.rank(public_data / "d4rl" / "halfcheetah_medium-v2.hdf5", policies, truth=truth, **QUICK)
    assert sorted(result.table()["normalised true score"]) == pytest.approx([0, 1])
    assert result.summary["verdict"] != "reliable"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policies": {"wide": torch.nn.Linear(5, 1)}}, "size 5.*size 2"),
        ({"policies": {"undefined": lambda states: states[:, :1].log()}}, "undefined.*NaN"),
        ({"discount": 1.5}, "discount must be"),
        ({"horizon": 0}, "horizon must be"),
        ({"effort": 0}, "effort must be"),
        ({"truth": {"gain_11": 1.0, "gain_22": 2.0}}, "lists 0 of the policies"),
        ({"deployed": pd.DataFrame({"policy": ["gain_0"] * 2, "return": [1, 2]})}, "a second time"),
        ({"estimates": pd.DataFrame({"policy": ["gain_0", "gain_1"], "mine": ["1", "high"]})}, "mine"),
        ({"ranker": "nowhere"}, "holds no trained ranker"),
    ],
)
def test_bad_input_is_refused_before_any_training(example, tmp_path, settings, message):
    with pytest.raises(opecast.InputError, match=message):
        opecast.rank(example.trajectories, **{"policies": example.policies, **settings}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("terminals", "timeouts", "discount", "expected"),
    [
        ([2], [6], None, (1, 4)),
        ([2, 4], [], None, (1, 1000)),
        ([], [], 1, (1, 10)),
        ([2], [6], 0.9, (0.9, None)),
    ],
)
def test_the_default_horizon(terminals, timeouts, discount, expected):
    rows = np.arange(10)
    log = {"observations": rows[:, None], "actions": np.zeros((10, 1)), "rewards": rows}
    log = from_arrays(log | {"terminals": np.isin(rows, terminals), "timeouts": np.isin(rows, timeouts)})
    objective = choose_objective(log, discount, None)
    assert objective == expected and ends_before_horizon(log, objective) == (expected == (1, 1000))


def test_no_batch_joins_two_episodes():
    log = {"observations": [[0], [1], [2], [100], [101]], "actions": [[0.0]] * 5, "rewards": [0] * 5}
    log |= {"terminals": [0] * 5, "timeouts": [0, 0, 1, 0, 1]}
    steps = TrajectoryDataModule(log, {"p": torch.nn.Linear(1, 1)}).training_batch(torch.Generator()).steps
    transitions = torch.cat([steps.observations, steps.next_observations], dim=1).unique(dim=0)
    assert transitions.tolist() == [[0, 1], [1, 2], [100, 101]]


def test_rank_needs_no_simulator(files, tmp_path):
    blocked = "import sys; sys.modules.update(dict.fromkeys(['mujoco', 'gym', 'gymnasium', 'd4rl']))"
    script = f"{blocked}; from opecast.cli import main; main(sys.argv[1:])"
    flags = ["rank", files / "log.hdf5", files / "policies", "--effort", "0.01", "--out", tmp_path]
    assert (
        "Verdict"
        in subprocess.run(
            [sys.executable, "-c", script, *flags], check=True, capture_output=True, text=True
        ).stdout
    )


def test_train_py_ranker_learns_from_estimates_and_votes_and_ranks_new_policies(
    trained, files, example, tmp_path
):
    (tmp_path / "votes.csv").write_text("worker,policy_a,policy_b,label\nann,gain_0,gain_1,0\n")
    inputs = {"trajectories": "log.hdf5", "policies": "policies", "truth": "truth.csv"}
    flags = [f"--data.{name}={files / file}" for name, file in inputs.items()]
    flags += [f"--data.estimates={trained[0] / 'estimates.csv'}", f"--data.votes={tmp_path / 'votes.csv'}"]
    out = tmp_path / "fit"
    flags += [f"--trainer.default_root_dir={out}", "--trainer.max_steps=200"]
    main(["fit", "--config", str(CONFIGS[0].with_name("ranker.yaml")), *flags])
    assert pd.read_csv(out / "metrics.csv")["spearman"].iloc[-1] > 0.9
    assert "ann" in opecast.load_checkpoint(out / "checkpoints/last.ckpt").slopes()

    unseen = {str(gain): controller(gain) for gain in (0.1, 1.4, -0.5, 0.5)}
    result = opecast.rank(example.trajectories, unseen, ranker=out, out=tmp_path / "rank")
    assert result.order == ["1.4", "0.5", "0.1", "-0.5"]
    assert result.summary["verdict"] == "uncertain" and result.summary["ranking"][0]["model_return"] is None
    assert "has no dynamics model" in (tmp_path / "rank/report.html").read_text()
    with pytest.raises(opecast.InputError, match="takes no discount"):
        opecast.rank(example.trajectories, unseen, ranker=out, discount=0.5)


def test_estimates_file_in_the_output_directory_is_not_overwritten(example, tmp_path):
    (path := tmp_path / "estimates.csv").write_text(content := "policy,mine\ngain_0,1\ngain_1,2\n")
    with pytest.raises(opecast.InputError, match=r"estimates\.csv"):
        opecast.rank(*example[:2], estimates=path, out=tmp_path, **QUICK)
    assert path.read_text() == content
