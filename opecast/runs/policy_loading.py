"""Loading policy files. It imports torch only once there is a policy to load."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opecast.runs.policy_header import read_header
from opecast.utilities.errors import InputError

SUFFIX = ".safetensors"


def load_policy(file: str | os.PathLike) -> Any:
    """Read one policy file, without running any code from it.

    The file that `opecast.learn` saves comes back as a function of a table, an ONNX graph as a function of an array,
    and every other kind as a `Policy`.
    """
    if (header := read_header(Path(file))) is not None:
        from opecast.runs.policy_file import decode_policy

        return decode_policy(Path(file), header)

    from opecast.policies.loading import load_policy as load_network_policy

    return load_network_policy(file)


def load_saved_targets(targets: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each target that is the path of a learned policy by that policy."""
    loaded = dict(targets)
    for name, spec in targets.items():
        if isinstance(spec, os.PathLike) or (isinstance(spec, str) and spec.lower().endswith(SUFFIX)):
            if read_header(Path(spec)) is None:
                cause = (
                    "it is not a policy that opecast learn saved"
                    if Path(spec).exists()
                    else "there is no such file"
                )
                raise InputError(f"Target {os.fspath(spec)!r}: {cause}.")
            loaded[name] = load_policy(spec)
    return loaded
