"""Reading arrays from an untrusted HDF5 file, for both trajectories and the policy in a D4RL file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import h5py

from opecast.policies.isolation import finishes_within_limits
from opecast.policies.sources import check_unpacked_size
from opecast.utilities.errors import InputError

# Limits on reading the variable-length entries of a file: a base, plus an allowance for each value.
_TIMEOUT_SECONDS, _SECONDS_PER_VALUE, _MAX_BYTES = 3.0, 1e-3, 2**31


def read_hdf5(path: Path, is_selected: Callable[[str], Any], max_bytes: int) -> dict[str, Any]:
    """Return the arrays whose names `is_selected` accepts."""
    with h5py.File(path, "r") as file:
        datasets = {name: dataset for name, dataset in list_datasets(file).items() if is_selected(name)}
        check_datasets(path, datasets, max_bytes)
        return {name: dataset[()] for name, dataset in datasets.items()}


def list_datasets(file: h5py.File) -> dict[str, h5py.Dataset]:
    """Return every array in the file. An entry that points to another file is refused."""
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    external = [name for name, link in links.items() if isinstance(link, h5py.ExternalLink)]
    entries = {} if external else {name: file.get(name) for name in links}
    datasets = {name: entry for name, entry in entries.items() if isinstance(entry, h5py.Dataset)}
    external += [name for name, dataset in datasets.items() if dataset.external or dataset.is_virtual]
    if external:
        raise InputError(f"its entry {external[0]!r} points to another file, which is never read")
    return datasets


def check_datasets(path: Path, datasets: Mapping[str, h5py.Dataset], max_bytes: int) -> None:
    """Refuse arrays that are too large, and corrupt variable-length values, on which HDF5 hangs or crashes."""
    check_unpacked_size(sum(dataset.nbytes for dataset in datasets.values()), max_bytes)
    if names := [name for name, dataset in datasets.items() if dataset.dtype.hasobject]:
        timeout = _TIMEOUT_SECONDS + min(_SECONDS_PER_VALUE * sum(datasets[name].size for name in names), 60)
        if not finishes_within_limits(_read_entries, [(path, names)], timeout, _MAX_BYTES):
            raise InputError(
                f"it is damaged: its variable-length entries, such as {names[0]!r}, cannot be read"
            )


def _read_entries(path: Path, names: list[str]) -> None:
    with h5py.File(path, "r", locking=False) as file:
        for name in names:
            file[name][()]
