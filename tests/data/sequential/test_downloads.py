import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from opecast import InputError
from opecast.data.sequential import d4rl
from opecast.data.sequential.sources import read_trajectories

ID, FILE = "halfcheetah-medium-v2", "halfcheetah_medium-v2.hdf5"


class FlakyHandler(SimpleHTTPRequestHandler):
    """Answers the first request with 503."""

    def do_GET(self):
        if hasattr(self.server, "has_failed"):
            return super().do_GET()
        self.server.has_failed = True
        return self.send_error(503)


@pytest.fixture(autouse=True)
def served(tmp_path, hdf5_file, monkeypatch):
    """The one file on a loopback server that replaces D4RL's."""
    path = tmp_path / "server/gym_mujoco_v2" / FILE
    path.parent.mkdir(parents=True)
    path.write_bytes(hdf5_file.read_bytes())
    with HTTPServer(("127.0.0.1", 0), partial(FlakyHandler, directory=tmp_path / "server")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(d4rl, "BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path / "cache"))
        yield path
        server.shutdown()


@pytest.fixture
def published(served, monkeypatch):
    monkeypatch.setitem(d4rl.SHA256, ID, hashlib.sha256(served.read_bytes()).hexdigest())
    return served


def test_id_is_downloaded_once_after_a_503_with_the_default_file_mode(tmp_path, published, arrays):
    first = read_trajectories(ID)
    published.unlink()
    assert first.digest() == read_trajectories(ID).digest() == read_trajectories(arrays).digest()
    assert (first.name, first.reference_scores, first.notes) == (ID, (-280.178953, 12135.0), ())
    assert [path.name for path in (tmp_path / "cache").iterdir()] == [FILE]
    (tmp_path / "new file").touch()
    assert (tmp_path / "cache" / FILE).stat().st_mode == (tmp_path / "new file").stat().st_mode


def test_terminal_gets_a_progress_bar(published, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    read_trajectories(ID)
    assert "100%" in capsys.readouterr().err


def test_download_with_the_wrong_checksum_is_not_kept(tmp_path):
    with pytest.raises(InputError, match="wrong SHA-256"):
        read_trajectories(ID)
    assert not list((tmp_path / "cache").iterdir())


def test_download_error_reports_url_and_cache_directory(tmp_path, served):
    (tmp_path / "cache").mkdir()
    served.rename(tmp_path / "cache/halfcheetah_medium-v1.hdf5")
    with pytest.raises(InputError) as caught:
        read_trajectories(ID)
    assert f"{d4rl.BASE_URL}/gym_mujoco_v2/{FILE}" in str(caught.value)
    assert str(tmp_path / "cache") in str(caught.value)


def test_cached_file_with_other_checksum_is_kept_with_note(tmp_path, served):
    (tmp_path / "cache").mkdir()
    served.rename(tmp_path / "cache" / FILE)
    assert "SHA-256 differs" in read_trajectories(ID).notes[0]


def test_misspelt_id_gets_a_suggestion():
    with pytest.raises(InputError, match=f"Did you mean {ID}"):
        read_trajectories("halfcheeta-medium-v2")


def test_addresses_and_checksums_are_the_published_ones(public_data):
    lines = [
        line.split("\t")
        for path in public_data.glob("d4rl/checksums/*")
        for line in path.read_text().splitlines()
    ]
    actual = {d4rl.get_url(name).removeprefix(d4rl.BASE_URL): digest for name, digest in d4rl.SHA256.items()}
    assert actual == {url.partition("offline_rl")[2]: digest for url, _, digest, _ in lines}
