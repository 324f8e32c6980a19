import json
import os
import pickle
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from opecast import InputError
from opecast.data.sequential.sources import read_trajectories
from opecast.policies.formats.native import save_policy
from opecast.policies.loading import load_policies, load_policy

STABLE_BASELINES = ["sac", "sac_gsde", "td3", "ppo", "ppo_normalised", "ppo_discrete", "a2c_gsde", "dqn"]
D3RLPY = ["cql", "iql", "td3_plus_bc", "bc", "discrete_cql"]
SAVED = [f"stable_baselines/{name}.zip" for name in STABLE_BASELINES] + [
    f"d3rlpy/{name}.d3" for name in D3RLPY
]


def load_expected(path, key):
    with np.load(path.with_name("expected.npz")) as arrays:
        return torch.from_numpy(arrays[f"{path.stem}/{key}"])


def get_central_actions(policy, observations):
    actions = policy.act(observations, torch.zeros(policy.action_size))
    return actions.argmax(-1) if policy.discrete else actions


@pytest.mark.parametrize("file", SAVED)
def test_saved_model_matches_library_predictions(saved, tmp_path, file):
    policy, observations = load_policy(saved / file), load_expected(saved / file, "observations")
    expected_actions = load_expected(saved / file, "central")
    assert len(expected_actions.unique()) > 1
    torch.testing.assert_close(
        get_central_actions(policy, observations), expected_actions, atol=1e-4, rtol=0, check_dtype=False
    )
    save_policy(policy, tmp_path / "own.safetensors")
    assert load_policy(tmp_path / "own.safetensors").digest() == policy.digest()


@pytest.mark.parametrize("name", ["sac", "ppo", "ppo_normalised", "ppo_discrete"])
def test_log_probabilities_match_stable_baselines(saved, name):
    path = saved / "stable_baselines" / f"{name}.zip"
    policy, actions = load_policy(path), load_expected(path, "sampled")
    if policy.discrete:
        actions = torch.eye(2)[actions]
    # Stable-Baselines3 ignores its own clipping, and loses digits where the tanh saturates.
    inside = ((actions - 1.75).abs() < 1.24 if name == "sac" else actions.abs() < 2).all(1)
    assert inside.sum() > 10
    actual = policy.log_prob(load_expected(path, "observations"), actions)
    torch.testing.assert_close(
        actual[inside], load_expected(path, "log_probs")[inside].float(), atol=2e-3, rtol=0
    )


def test_policy_whose_vecnormalize_file_is_missing_is_refused(saved, tmp_path):
    shutil.copy(saved / "stable_baselines/ppo_normalised.zip", tmp_path)
    with pytest.raises(InputError, match=r"VecNormalize.*ppo_normalised_vecnormalize.pkl"):
        load_policy(tmp_path / "ppo_normalised.zip")


@pytest.mark.parametrize("statistics", ["run_vecnormalize_500_steps.pkl", "vec_normalize.pkl"])
def test_vecnormalize_file_applies_only_to_its_policy(saved, tmp_path, statistics):
    directory = saved / "stable_baselines"
    shutil.copy(directory / "ppo_normalised.zip", tmp_path / "run_500_steps.zip")
    shutil.copy(directory / "ppo_normalised_vecnormalize.pkl", tmp_path / statistics)
    shutil.copy(directory / "ppo.zip", tmp_path)
    actual = {name: policy.digest() for name, policy in load_policies(tmp_path, 3, 1, False).items()}
    assert actual == {
        "ppo": load_policy(directory / "ppo.zip").digest(),
        "run_500_steps": load_policy(directory / "ppo_normalised.zip").digest(),
    }


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_dope_pickle_matches_closed_form(tmp_path, dope_weights, protocol):
    dope_weights["fc0/weight"] = np.asfortranarray(dope_weights["fc0/weight"])
    (tmp_path / "p.pkl").write_bytes(pickle.dumps(dope_weights, protocol))
    observations, noise = torch.linspace(-2, 2, 21).reshape(7, 3), torch.linspace(-1, 1, 14).reshape(7, 2)

    def layer(name, values):
        return values @ dope_weights[f"{name}/weight"].T + dope_weights[f"{name}/bias"]

    hidden = layer("fc1", layer("fc0", observations.numpy()).clip(0)).clip(0)
    expected_actions = np.tanh(
        layer("last_fc", hidden) + np.exp(layer("last_fc_log_std", hidden)) * noise.numpy()
    )
    np.testing.assert_allclose(
        load_policy(tmp_path / "p.pkl").act(observations, noise), expected_actions, atol=1e-6
    )


def test_native_format_rejects_newer_version_and_missing_header(tmp_path):
    path = tmp_path / "p.safetensors"
    safetensors.torch.save_file({"weight": torch.zeros(1)}, path)
    with pytest.raises(InputError, match="save_policy"):
        load_policy(path)
    safetensors.torch.save_file(
        {"weight": torch.zeros(1)}, path, {"opecast_policy": json.dumps({"format": 2})}
    )
    with pytest.raises(InputError, match="format 2"):
        load_policy(path)
    with pytest.raises(InputError, match="ONNX"):
        save_policy(nn.GRU(2, 2), path)


@pytest.mark.parametrize("rows", [1, "batch", None])
@pytest.mark.parametrize("external", [False, True])
def test_onnx_graph_matches_closed_form(write_onnx, rows, external):
    path, weight = write_onnx(rows=rows, external=external)
    policy = load_policies([path], 3, 2, False)["graph"]
    observations = torch.linspace(-1, 1, 30).reshape(2, 5, 3)
    torch.testing.assert_close(
        get_central_actions(policy, observations), (observations @ torch.from_numpy(weight)).tanh()
    )
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    with pytest.raises(InputError, match=r"size 4.*size 3"):
        load_policies([path], 4, 2, False)


def test_onnx_graph_that_only_works_on_one_row_runs_row_by_row(write_onnx):
    path, weight = write_onnx(rows=1, reshape=True)
    observations = torch.linspace(-1, 1, 15).reshape(5, 3)
    actions = get_central_actions(load_policies([path], 3, 2, False)["graph"], observations)
    torch.testing.assert_close(actions, (observations @ torch.from_numpy(weight)).tanh())


@pytest.mark.parametrize("task", ["halfcheetah", "walker2d"])
def test_policy_in_a_d4rl_file_reproduces_its_log_probabilities(public_data, task):
    path = public_data / "d4rl" / f"{task}_medium-v2.hdf5"
    log = read_trajectories(path)
    actual = load_policy(path).log_prob(torch.from_numpy(log.observations), torch.from_numpy(log.actions))
    np.testing.assert_allclose(actual, log.action_log_probs, atol=1e-4)


def test_every_public_policy_opens(public_data):
    sizes = {"door": (39, 28), "d3rlpy_cql_hopper": (11, 3), "d4rl": (45, 24)}
    sizes |= {"ant": (111, 8), "pen": (45, 24), "lunar_lander": (8, 4), "zoo": (3, 1)}
    files = [
        path
        for path in (public_data / "policies").rglob("*.*")
        if path.suffix != ".json" and "vecnormalize" not in path.name
    ]
    assert len(files) >= 37
    for path in [*files, public_data / "d4rl/pen-expert-v1.hdf5"]:
        observation_size, action_size = sizes.get(
            path.parent.name, (4, 2) if "maze" in path.name else (17, 6)
        )
        policy = load_policies([path], observation_size, action_size, path.parent.name == "lunar_lander")[
            path.stem
        ]
        assert policy.act(torch.zeros(observation_size), torch.ones(action_size)).isfinite().all()
