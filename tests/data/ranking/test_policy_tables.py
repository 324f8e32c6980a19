import pandas as pd
import pytest

from opecast import InputError
from opecast.data.ranking.policy_tables import VOTE_COLUMNS, read_returns, read_user_workers
from opecast.data.tables.writing import write_csv

POLICIES = ["a", "b", "c"]


def test_votes_are_read_from_either_argument(tmp_path):
    path = tmp_path / "votes.csv"
    rows = ["w,b,a,1", "w,a.onnx,C,0.25", "w,a,a,0.5", "w,b,c,", "w,a,other,1"]
    path.write_text("\n".join(["Worker,Policy A,Policy B,Label", *rows]))
    for user in (read_user_workers(path, None, POLICIES), read_user_workers(None, path, POLICIES)):
        assert user.estimates == {}
        assert user.votes.to_numpy().tolist() == [["w", "a", "c", 0.25], ["w", "b", "a", 1.0]]
        assert "1 of 5 votes name a policy that was not given, such as 'other'" in user.notes[0]


@pytest.mark.parametrize(
    ("vote", "message"),
    [
        (("w", "a", "b", 2), "column 'label', row .*2 is not 1"),
        (("w", "a", "b", "left"), "column 'label'"),
        (("w", "x", "y", 1), "no labelled vote on two of the policies given.*'x'"),
        ((None, "a", "b", 1), "column 'worker'"),
    ],
)
def test_invalid_votes_are_refused(vote, message):
    with pytest.raises(InputError, match=message):
        read_user_workers(None, pd.DataFrame([vote], columns=VOTE_COLUMNS), POLICIES)


def test_too_many_voters_are_refused():
    votes = pd.DataFrame({"worker": range(51), "policy_a": "p0", "policy_b": "p1", "label": 1})
    with pytest.raises(InputError, match="51 workers; the limit for 1,000 policies is 50"):
        read_user_workers(None, votes, [f"p{index}" for index in range(1000)])


@pytest.mark.parametrize(
    "names",
    [
        ["=1+1", "-0.5", "+noise", "a/b", "x\nz", "plain"],
        ["1.1", "1.10", "007", "7"],
        ["-0.5", "1"],
        ["NA", "None", "x"],
    ],
)
def test_written_returns_and_estimates_read_back(names, tmp_path):
    returns = {name: float(index) for index, name in enumerate(names)}
    frame = pd.DataFrame({"policy": names, "return": returns.values()})
    write_csv(frame, tmp_path / "truth.csv")
    assert read_returns(tmp_path / "truth.csv", names, "truth") == returns
    write_csv(frame.assign(worker="-w").rename(columns={"return": "estimate"}), tmp_path / "estimates.csv")
    assert read_user_workers(tmp_path / "estimates.csv", None, names).estimates == {"-w": returns}
