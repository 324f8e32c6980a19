"""D4RL's locomotion data sets by id: their files, checksums and reference scores."""

import hashlib
import json
import logging
import os
import shutil
import sys
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from opecast.utilities.errors import InputError

BASE_URL = "http://rail.eecs.berkeley.edu/datasets/offline_rl"
TIME_LIMIT = 1000
RETRY_COUNT = 3
# The returns of D4RL's random and expert policies, which normalise to 0 and 1.
REFERENCE_SCORES = {
    "halfcheetah": (-280.178953, 12135.0),
    "hopper": (-20.272305, 3234.3),
    "walker2d": (1.629008, 4592.3),
}
SHA256: dict[str, str] = json.loads(files("opecast.data.sequential").joinpath("d4rl_sha256.json").read_text())


def get_file_name(dataset_id: str) -> str:
    name, version = dataset_id.rsplit("-", 1)
    name = name.replace("-", "_")
    if version != "v0":
        return f"{name}-{version}.hdf5"
    return name.replace("medium_replay", "mixed").replace("walker2d_mixed", "walker_mixed") + ".hdf5"


def get_url(dataset_id: str) -> str:
    version = dataset_id.rsplit("-", 1)[1]
    return f"{BASE_URL}/gym_mujoco{'' if version == 'v0' else f'_{version}'}/{get_file_name(dataset_id)}"


def get_reference_scores(path: Path) -> tuple[float, float] | None:
    """Return the scores of the task, for a file that is named like one of D4RL's."""
    for dataset_id in SHA256:
        if path.stem == dataset_id or path.name == get_file_name(dataset_id):
            return REFERENCE_SCORES[dataset_id.split("-")[0]]
    return None


def get_cache_directory() -> Path:
    return Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser()


def is_published_file(path: Path, dataset_id: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == SHA256[dataset_id]


def fetch_dataset(dataset_id: str) -> Path:
    """Return the data set's file in D4RL's cache, downloaded if it is not there. A cached file is never replaced."""
    path = get_cache_directory() / get_file_name(dataset_id)
    if path.exists():
        return path
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    try:
        downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=2**20, timeout=30)
        registry = {path.name: f"sha256:{SHA256[dataset_id]}"}
        urls = {path.name: get_url(dataset_id)}
        pooch.Pooch(path.parent, "", registry, urls, RETRY_COUNT).fetch(path.name, downloader=downloader)
        # pooch downloads into a temporary file of mode 0600, which other users of the cache cannot read.
        with TemporaryDirectory(dir=path.parent) as directory:
            (reference := Path(directory, "default mode")).touch()
            shutil.copymode(reference, path)
    except (OSError, ValueError) as error:
        mismatch = not isinstance(error, OSError)
        cause = "the downloaded file has the wrong SHA-256, and was deleted" if mismatch else str(error)[:200]
        raise InputError(
            f"{dataset_id} is not cached, and could not be downloaded from {get_url(dataset_id)}: {cause}. "
            f"Put the file in {path.parent}, or set D4RL_DATASET_DIR to the directory that holds it."
        ) from error
    return path
