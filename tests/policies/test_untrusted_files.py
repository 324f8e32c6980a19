"""Policy files run no code, reach no other file, and fail with a message when damaged."""

import base64
import io
import json
import pickle
import shutil
import struct
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from opecast import InputError
from opecast.policies.formats.native import save_policy
from opecast.policies.loading import load_policies, load_policy
from opecast.policies.sources import MAX_POLICY_BYTES

TRIAL_COUNT = 45


class FileCreator:
    """Creates a file when it is unpickled."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


@pytest.fixture
def payload(tmp_path):
    marker = tmp_path / "marker"
    pickle.loads(pickle.dumps(FileCreator(marker)))
    marker.unlink()
    yield FileCreator(marker)
    assert not marker.exists()


def serialize_torch(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def copy_zip(source, target, changes):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name, data in ({name: old.read(name) for name in old.namelist()} | changes).items():
            new.writestr(name, data)
    return target


@pytest.mark.parametrize("suffix", [".pkl", ".d3"])
def test_pickle_cannot_run_code(tmp_path, payload, suffix):
    (path := tmp_path / f"p{suffix}").write_bytes(pickle.dumps({"fc0/weight": payload}))
    with pytest.raises(InputError, match="never code"):
        load_policy(path)


def test_pickle_cannot_hold_an_array_of_objects(tmp_path):
    (path := tmp_path / "p.pkl").write_bytes(pickle.dumps({"fc0/weight": np.array([None])}))
    with pytest.raises(InputError, match="not of numbers"):
        load_policy(path)


def test_nested_torch_weights_cannot_run_code(tmp_path, saved, payload):
    stored = pickle.loads((saved / "d3rlpy/bc.d3").read_bytes())
    (tmp_path / "p.d3").write_bytes(pickle.dumps(stored | {"torch": serialize_torch(payload)}))
    copy_zip(saved / "stable_baselines/sac.zip", tmp_path / "p.zip", {"policy.pth": serialize_torch(payload)})
    for name in ("p.d3", "p.zip"):
        with pytest.raises(InputError, match="code is never loaded"):
            load_policy(tmp_path / name)


def test_zips_embedded_pickles_are_ignored_and_nothing_is_extracted(tmp_path, saved, payload, monkeypatch):
    source = saved / "stable_baselines/sac.zip"
    with zipfile.ZipFile(source) as archive:
        data = json.loads(archive.read("data"))
    for key in ("policy_class", "action_space", "observation_space"):
        data[key][":serialized:"] = base64.b64encode(pickle.dumps(payload)).decode()
    (directory := tmp_path / "inner").mkdir()
    monkeypatch.chdir(directory)
    path = copy_zip(
        source, directory / "p.zip", {"data": json.dumps(data), "../marker": "", str(payload.marker): ""}
    )
    assert load_policy(path).digest() == load_policy(source).digest()
    assert list(directory.iterdir()) == [path]


def test_vecnormalize_file_cannot_run_code(tmp_path, saved, payload):
    shutil.copy(saved / "stable_baselines/ppo_normalised.zip", tmp_path / "p.zip")
    (tmp_path / "p_vecnormalize.pkl").write_bytes(pickle.dumps({"venv": payload}))
    with pytest.raises(InputError, match="not a VecNormalize file"):
        load_policy(tmp_path / "p.zip")


@pytest.mark.parametrize("route", ["relative", "absolute", "symlink"])
def test_onnx_weights_outside_directory_are_rejected(tmp_path, write_onnx, route):
    import onnx

    path, _ = write_onnx(external=True)
    outside = path.with_name("graph.onnx.data").rename(tmp_path / "outside")
    path.with_name("link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    location = {"relative": "../outside", "absolute": str(outside), "symlink": "link"}[route]
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside its directory"):
        load_policy(path)


def test_sizes_past_the_limit_are_refused_before_anything_is_unpacked(tmp_path, saved):
    data = bytearray((saved / "stable_baselines/sac.zip").read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, 2**31)
    (tmp_path / "claims.zip").write_bytes(data)
    with (tmp_path / "sparse.pkl").open("wb") as file:
        file.truncate(MAX_POLICY_BYTES + 1)
    with h5py.File(tmp_path / "empty.hdf5", "w") as file:
        file.create_dataset("metadata/policy/fc0/weight", (10**6, 10**6), "f4", chunks=(8, 8))
    view = {"actor.mu.0.weight": torch.zeros(1).expand(10**5, 10**5), "actor.mu.0.bias": torch.zeros(1)}
    copy_zip(saved / "stable_baselines/td3.zip", tmp_path / "view.zip", {"policy.pth": serialize_torch(view)})
    for name in ("claims.zip", "view.zip", "sparse.pkl", "empty.hdf5"):
        with pytest.raises(InputError, match=f"the limit is {MAX_POLICY_BYTES:,}"):
            load_policy(tmp_path / name)


def test_corrupt_variable_length_string_is_refused(tmp_path, dope_weights):
    with h5py.File(path := tmp_path / "p.hdf5", "w") as file:
        file.update({f"metadata/policy/{key}": value for key, value in dope_weights.items()})
    assert load_policy(path).action_size == 2
    data = bytearray(path.read_bytes())
    # HDF5 loops forever on a heap object of index 0 and size 0.
    start = data.index(b"GCOL") + 16
    data[start : start + 16] = bytes(16)
    path.write_bytes(data)
    with pytest.raises(InputError, match="variable-length entries"):
        load_policy(path)


@pytest.mark.parametrize(
    "kind", ["dope", "native", "d4rl", "onnx", "stable_baselines", "vecnormalize", "d3rlpy"]
)
def test_damaged_file_loads_or_is_refused_with_its_name(
    request, tmp_path, saved, dope_file, dope_weights, kind
):
    sizes, path = (3, 2), dope_file
    if kind == "native":
        save_policy(load_policy(dope_file), path := tmp_path / "p.safetensors")
    elif kind == "d4rl":
        with h5py.File(path := tmp_path / "p.hdf5", "w") as file:
            file.update(
                {
                    f"metadata/policy/{key}": np.bytes_(value) if isinstance(value, str) else value
                    for key, value in dope_weights.items()
                }
            )
    elif kind == "onnx":
        path, _ = request.getfixturevalue("write_onnx")()
    elif kind == "d3rlpy":
        path = Path(shutil.copy(saved / "d3rlpy/bc.d3", tmp_path))
    elif kind != "dope":
        sizes, path = (3, 1), Path(shutil.copy(saved / "stable_baselines/ppo_normalised.zip", tmp_path))
        statistics = Path(shutil.copy(saved / "stable_baselines/ppo_normalised_vecnormalize.pkl", tmp_path))
    target = statistics if kind == "vecnormalize" else path
    load_policies([path], *sizes, False)
    original, random, refused = np.frombuffer(target.read_bytes(), np.uint8), np.random.default_rng(0), 0
    for trial in range(TRIAL_COUNT):
        damaged = original.copy()
        damaged[random.integers(len(original), size=3)] = random.integers(256, size=3)
        target.write_bytes(damaged if trial % 3 else original[: len(original) * trial // TRIAL_COUNT])
        try:
            load_policies([path], *sizes, False)
        except InputError as error:
            assert path.name in str(error)
            refused += 1
    assert refused >= TRIAL_COUNT // 3
