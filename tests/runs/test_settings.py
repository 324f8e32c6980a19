import pytest

from opecast.runs.settings import list_differences

MODEL_BASED = "opecast.lightning_modules.model_based.ModelBased"
REWARD_ENSEMBLE = "opecast.lightning_modules.reward_ensemble.RewardEnsemble"


@pytest.mark.parametrize(
    ("class_path", "requested", "expected"),
    [
        (REWARD_ENSEMBLE, {"patience": 3, "plain": True}, []),
        (REWARD_ENSEMBLE, {"patience": 9, "plain": True}, ["init_args.patience was 3 and is now 9"]),
        (
            MODEL_BASED,
            {"teams": 1, "caution": 0.0, "batch_parts": 1, "decay_linear": True, "fading": 0.0},
            [],
        ),
    ],
)
def test_missing_argument_takes_added_setting_or_default(class_path, requested, expected):
    stored = {"class_path": class_path, "init_args": {}}
    assert list_differences(stored, {"class_path": class_path, "init_args": requested}) == expected
