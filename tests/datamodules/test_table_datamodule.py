import numpy as np
import pandas as pd
import pytest

from opecast.cli import main


def test_rows_without_action_or_reward_are_predicted_with_their_ids(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"plan": rng.choice(["01", "1"], 300), "arm": rng.choice(["Call", "Mail"], 300)})
    log.assign(y=((log["plan"] == "01") == (log["arm"] == "Call")) * 1).to_csv("log.csv", index=False)
    pd.DataFrame({"id": ["007", "008"], "plan": ["1", "1"]}).to_csv("new.csv", index=False)
    model = "--model RewardEnsemble --model.members 5 --model.learning_rate 0.03"
    trainer = (
        "--trainer.callbacks+ UncertaintyDecomposition --trainer.max_steps 45 --trainer.default_root_dir run"
    )
    data = (
        "--data TableDataModule --data.path log.csv --data.context [plan] --data.action arm --data.reward y"
    )
    main(f"fit {model} {data} {trainer}".split())
    new_rows = "--config run/config.yaml --ckpt_path last --data.path new.csv"
    main(f"predict {new_rows} --data.row_id id".split())
    predictions = pd.read_parquet("run/predictions.parquet")
    assert predictions["row"].tolist() == ["007", "008"]
    assert predictions[["mean_Call", "mean_Mail"]].to_numpy() == pytest.approx(
        np.array([[0, 1]] * 2), abs=0.1
    )
    with pytest.raises(SystemExit, match="2"):
        main(f"test {new_rows}".split())
    assert "new.csv" in capsys.readouterr().err
