import sys

import pytest
import yaml

import opecast
from opecast.cli import main
from opecast.cli.config_guard import ConfigGuard
from tests.runs.helpers import get_error_message, make_fit_arguments, read_metrics

USER_MODULE = """
import torch
from opecast.lightning_modules.reward_ensemble import RewardEnsemble

class UserEnsemble(RewardEnsemble):
    pass

class UserBackbone(torch.nn.Linear):
    pass
"""


@pytest.mark.parametrize(
    "text",
    [
        "model: {class_path: planted.Model}",
        "model: planted.Model",
        "trainer.callbacks+: [planted.Model]",
        "trainer: {profiler: {class_path: opecast.utilities.files.os.system}}",
        "trainer: {callbacks: [{class_path: LambdaCallback, init_args: {setup: planted.Model}}]}",
        "model: {init_args: {spec: {class_path: opecast.utilities.files.Path}}}",
        "model: nested.yaml",
        "model: '{class_path: planted.Model}'",
        "model: !!python/object/apply:planted.Model []",
        "model: {init_args: {backbone: planted.Model}}",
        "model: {init_args: '{backbone: planted.Model}'}",
        "{allow_class: [planted.Model], model: planted.Model}",
    ],
)
def test_config_cannot_import_unnamed_class(text, tmp_path, monkeypatch, capsys):
    (tmp_path / "planted.py").write_text("open(__file__ + '.ran', 'w')\nclass Model: ...")
    (tmp_path / "nested.yaml").write_text("class_path: planted.Model")
    (tmp_path / "config.yaml").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    get_error_message(make_fit_arguments(tmp_path / "out", "--config", str(tmp_path / "config.yaml")), capsys)
    assert not (tmp_path / "planted.py.ran").exists()


@pytest.fixture
def user_package(tmp_path, monkeypatch):
    (tmp_path / "user_package").mkdir()
    (tmp_path / "user_package/models.py").write_text(USER_MODULE)
    (tmp_path / "user_package/__init__.py").write_text("from user_package.models import *")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("user_package", "user_package.models"):
        sys.modules.pop(name, None)


def test_user_model_class_resumes_and_loads_once_named(user_package, tmp_path, capsys):
    out, name = tmp_path / "out", "user_package.models.UserEnsemble"
    main(make_fit_arguments(out, f"--model={name}", "--trainer.max_steps=5"))
    flags = ["--config", str(out / "config.yaml"), "--ckpt_path=last"]
    assert "--allow-class" in get_error_message(["fit", *flags], capsys)
    main(["fit", *flags, "--model", name, "--trainer.max_steps=10"])
    assert read_metrics(out)["step"].tolist() == [5, 10]
    main(["validate", *flags, "--allow-class", name])
    with pytest.raises(opecast.InputError, match=r"classes=\[UserEnsemble\]"):
        opecast.load_checkpoint(out / "checkpoints/last.ckpt")
    cls = sys.modules["user_package"].UserEnsemble
    assert type(opecast.load_checkpoint(out / "checkpoints/last.ckpt", classes=[cls])) is cls


def test_user_backbone_resumes_and_loads_once_named(user_package, tmp_path, capsys):
    out, name = tmp_path / "out", "user_package.models.UserBackbone"
    main(make_fit_arguments(out, f"--model.backbone={name}", "--trainer.max_steps=5"))
    flags, path = ["--config", str(out / "config.yaml")], out / "checkpoints/last.ckpt"
    assert "--allow-class" in get_error_message(["predict", *flags, "--ckpt_path=last"], capsys)
    main(["fit", *flags, f"--ckpt_path={path}", "--allow-class", name, "--trainer.max_steps=10"])
    main(["predict", *flags, "--ckpt_path=last", f"--model.backbone={name}"])
    assert read_metrics(out)["step"].tolist() == [5, 10] and (out / "predictions.parquet").exists()
    cls = sys.modules.pop("user_package.models").UserBackbone
    with pytest.raises(opecast.InputError, match=r"classes=\[UserBackbone\]"):
        opecast.load_checkpoint(path)
    assert opecast.load_checkpoint(path, classes=[cls]).hparams["backbone"] is cls
    assert "user_package.models" not in sys.modules


@pytest.mark.parametrize(
    ("trainer", "is_migrated"), [({"barebones": False}, True), ({"max_steps": 1}, False)]
)
def test_only_saved_config_gets_added_settings(trainer, is_migrated, tmp_path):
    model = {"class_path": "opecast.lightning_modules.model_based.ModelBased", "init_args": {"teams": 2}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"trainer": trainer, "model": model}))
    argv = list(ConfigGuard(["--config", str(tmp_path / "config.yaml"), "--model.fading=1"]).check())
    assert ("--model.init_args.batch_parts=1" in argv) == is_migrated
    assert argv[-1] == "--model.fading=1" and not any("teams" in word for word in argv)
