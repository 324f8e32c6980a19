import sqlite3
from contextlib import closing

import numpy as np
import pytest

from opecast import InputError
from opecast.data.preferences import embedding
from opecast.data.preferences.inputs import DEFAULT_MODEL


@pytest.fixture(scope="module")
def encoder():
    try:
        return embedding._load_encoder(DEFAULT_MODEL, "cpu").float()
    except InputError as error:
        pytest.skip(str(error))


@pytest.fixture
def loads(encoder, monkeypatch):
    calls = []
    monkeypatch.setattr(embedding, "_load_encoder", lambda *arguments: calls.append(arguments) or encoder)
    return calls


def test_short_texts_match_the_librarys_own_embedding(encoder, loads, tmp_path):
    texts = [
        "A cat sat on the mat, and then it slept.",
        "",
        "Hello",
        "A cat sat on the mat, and then it slept.",
    ]
    embedded = embedding.embed_texts(texts, DEFAULT_MODEL, tmp_path)
    np.testing.assert_allclose(embedded.vectors, encoder.encode(texts), atol=1e-5)
    assert embedded.windows.tolist() == [1] * 4


def test_the_end_of_a_long_text_counts(encoder, loads, tmp_path):
    token_count = encoder.max_seq_length - 2
    embedded = embedding.embed_texts(["cat " * token_count + "bank " * token_count], DEFAULT_MODEL, tmp_path)
    assert embedded.windows.tolist() == [2]
    np.testing.assert_allclose(
        embedded.vectors[0], encoder.encode(["cat " * token_count, "bank " * token_count]).mean(0), atol=1e-5
    )


def test_default_prompt_is_applied_and_replaces_vectors_cached_without_it(
    encoder, loads, tmp_path, monkeypatch
):
    texts = ["A cat sat on the mat.", "Hello"]
    unprompted = embedding.embed_texts(texts, DEFAULT_MODEL, tmp_path).vectors
    with closing(sqlite3.connect(next(tmp_path.glob("*.sqlite")))) as store:
        store.execute("PRAGMA user_version = 0")
    monkeypatch.setattr(encoder, "prompts", {"query": "query: "})
    monkeypatch.setattr(encoder, "default_prompt_name", "query")
    vectors = embedding.embed_texts(texts, DEFAULT_MODEL, tmp_path).vectors
    np.testing.assert_allclose(vectors, encoder.encode(texts), atol=1e-5)
    assert np.abs(vectors - unprompted).max() > 0.01
    windows = [word * (encoder.max_seq_length - 4) for word in ("cat ", "bank ")]
    vectors = embedding.embed_texts(["".join(windows)], DEFAULT_MODEL, tmp_path).vectors
    np.testing.assert_allclose(vectors[0], encoder.encode(windows).mean(0), atol=1e-5)


def test_a_text_is_embedded_once_and_not_stored(loads, tmp_path):
    first = embedding.embed_texts(["private words", "two"], DEFAULT_MODEL, tmp_path)
    again = embedding.embed_texts(["two", "private words"], DEFAULT_MODEL, tmp_path)
    assert len(loads) == 1
    np.testing.assert_array_equal(again.vectors, first.vectors[::-1])
    assert not any(b"private" in path.read_bytes() for path in tmp_path.iterdir())


def test_a_directory_that_holds_no_model_is_refused(encoder, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(InputError, match="cannot be loaded"):
        embedding.embed_texts(["one"], str(tmp_path / "model"), tmp_path / "cache")
