import gzip
import io
import json
import lzma

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opecast import InputError
from opecast.data.preferences.pairs import read_pairs

QUESTION, GOOD, BAD = "What is 2 + 2?", "It is 4.", "It is 5."


def create_message(role, text):
    return {"role": role, "content": text}


LAYOUTS = {
    "plain": {"Prompt": QUESTION, "chosen": GOOD, "rejected": BAD},
    "sharegpt": {
        "conversations": [{"from": "human", "value": QUESTION}],
        "chosen": {"from": "gpt", "value": GOOD},
        "rejected": {"from": "gpt", "value": BAD},
    },
    "messages": {
        "chosen": [create_message("user", QUESTION), create_message("assistant", GOOD)],
        "rejected": [create_message("user", QUESTION), create_message("assistant", BAD)],
    },
    "alpaca_eval": {"instruction": QUESTION, "output_1": GOOD, "output_2": BAD, "preference": 1.0},
    "llmbar": {"input": QUESTION, "output_1": GOOD, "output_2": BAD, "label": 1},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    records = [LAYOUTS[layout]] * 2
    (tmp_path / "list.json").write_text(json.dumps(records, indent=1), "utf-8-sig")
    (tmp_path / "lines.jsonl.gz").write_bytes(
        gzip.compress("\r\n\r\n".join(map(json.dumps, records)).encode())
    )
    pd.DataFrame(records).to_parquet(tmp_path / "table.parquet")
    for source in (records, pd.DataFrame(records), *tmp_path.iterdir()):
        pairs = read_pairs(source, "pairs")
        assert (pairs.prompts, pairs.responses) == ([QUESTION] * 2, [(GOOD, BAD)] * 2)
        assert pairs.first_wins.tolist() == [1, 1]


def test_a_spreadsheet_of_pairs(tmp_path):
    pd.DataFrame(
        [LAYOUTS["plain"], {"Prompt": "Say nothing.", "chosen": "", "rejected": "No; I won't."}]
    ).to_csv(tmp_path / "pairs.csv", sep=";")
    assert read_pairs(tmp_path / "pairs.csv", "pairs").responses == [(GOOD, BAD), ("", "No; I won't.")]


def test_shards_streams_and_arrow_tables_are_one_set(tmp_path):
    records = [LAYOUTS["plain"], LAYOUTS["plain"] | {"chosen": "Four."}]
    (tmp_path / "part-1.jsonl.xz").write_bytes(lzma.compress(json.dumps(records[0]).encode()))
    pd.DataFrame(records[1:]).to_csv(tmp_path / "part-2.csv.zip", index=False)
    columns = pd.DataFrame(records).to_dict("list")
    for source in (
        tmp_path,
        str(tmp_path / "part-*"),
        io.StringIO(json.dumps(records)),
        columns,
        pa.table(columns),
    ):
        assert read_pairs(source, "pairs").responses == [(GOOD, BAD), ("Four.", BAD)]


def test_embeddings_saved_as_csv_read_back(tmp_path):
    pairs = pd.DataFrame({"chosen_embedding": [[0.5, -1e-05]], "rejected_embedding": [[2.0, 3.0]]})
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    assert read_pairs(tmp_path / "pairs.csv", "pairs").digest() == read_pairs(pairs, "pairs").digest()


def test_whole_dialogues_split_at_the_last_shared_turn():
    prefix = f"\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: {QUESTION}\n\nAssistant:"
    pairs = read_pairs([{"chosen": f"{prefix} {GOOD}", "rejected": f"{prefix} {BAD}"}], "pairs")
    assert (pairs.prompts, pairs.responses) == ([prefix.strip()], [(GOOD, BAD)])


def test_winners_ties_and_missing_labels():
    records = [{**LAYOUTS["alpaca_eval"], "preference": label} for label in (1, 2, 0, None, "tie", 1.75)]
    np.testing.assert_array_equal(read_pairs(records, "pairs").first_wins, [1, 0, 0.5, np.nan, 0.5, 0.25])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"question": "?", "answer": "!"}, "needs 'chosen' and 'rejected'.*'question', 'answer'"),
        ({"chosen": GOOD}, "'rejected' is missing"),
        ({**LAYOUTS["llmbar"], "label": 0}, "'label' is '0', but must be 1 or 2"),
        ({"chosen": {"text": GOOD}, "rejected": BAD}, "'chosen' must be text"),
        ({"chosen_embedding": [1, 2], "rejected_embedding": [1]}, "finite numbers, of one length"),
        ({"chosen_embedding": [1], "rejected_embedding": [2]}, "differ in size from the first pair's"),
    ],
)
def test_errors_report_row_and_cause(record, cause):
    with pytest.raises(InputError, match=f"mine.json, row 2: .*{cause}"):
        read_pairs([LAYOUTS["plain"], record], "mine.json")


VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["value", "content"]), inner),
    max_leaves=4,
)
FIELDS = ["prompt", "chosen", "rejected", "output_1", "output_2", "preference", "chosen_embedding"]


@given(st.dictionaries(st.sampled_from(FIELDS), VALUES), st.integers(0, 300))
def test_malformed_or_truncated_files_are_read_or_refused(tmp_path_factory, fields, length):
    path = tmp_path_factory.mktemp("pairs") / "pairs.json"
    whole = json.dumps([{**LAYOUTS["alpaca_eval"], **fields}])
    for content in (whole, whole[:length]):
        path.write_text(content)
        try:
            assert len(read_pairs(path, "pairs.json")) == 1
        except InputError as error:
            assert "pairs.json" in str(error)


def test_public_sets_open(public_data):
    sets = {path.name: read_pairs(path, path.name) for path in (public_data / "preference").rglob("*.json")}
    assert sorted(map(len, sets.values())) == [100, 300, *[805] * 6]
    assert all(all(pairs.prompts) for pairs in sets.values())
    leaderboard = pd.read_csv(
        public_data / "preference/alpaca_eval/alpaca_eval_gpt4_leaderboard.csv", index_col=0
    )
    win_rate = 1 - np.nanmean(sets["text_davinci_001.annotations.json"].first_wins)
    assert 100 * win_rate == pytest.approx(leaderboard.win_rate["text_davinci_001"])
