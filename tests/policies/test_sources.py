import pytest

from opecast import InputError
from opecast.policies.sources import MAX_POLICIES, find_policies


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).touch()
    return [directory / name for name in names]


def test_directory_lists_policies_in_natural_order(tmp_path):
    create_files(tmp_path, "p10.pkl", "p2.zip", "log.hdf5", "notes.txt", "._p2.zip", "p2_vecnormalize.pkl")
    assert list(find_policies(tmp_path)) == ["p2", "p10"]


def test_files_that_share_a_stem_are_named_by_their_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_files(tmp_path, "a/best.zip", "b/best.zip", "b/last.zip")
    assert list(find_policies(["a", "b"])) == ["a/best.zip", "b/best.zip", "last"]


def test_invalid_sources_report_cause(tmp_path):
    policy, pickled_module = create_files(tmp_path, "a/p.pkl", "b/model.pt")
    invalid_sources = {
        "given twice": [policy, policy],
        "no such policy file": [tmp_path / "gone.pkl"],
        "pass the module in Python": [pickled_module],
        "holds no policy files": [pickled_module.parent],
        "No policies": {},
        f"limit is {MAX_POLICIES:,}": [abs] * (MAX_POLICIES + 1),
    }
    for message, sources in invalid_sources.items():
        with pytest.raises(InputError, match=message):
            find_policies(sources)
