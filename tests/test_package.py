import importlib
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import opecast
from opecast.cli import COMMANDS, main
from opecast.utilities.errors import import_extra

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_that_the_package_needs(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", str(tmp_path), str(ROOT)]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    expected = {
        path.relative_to(ROOT) for path in ROOT.glob("opecast/**/*.*") if "__pycache__" not in path.parts
    }
    expected |= {"opecast" / path.relative_to(ROOT) for path in ROOT.glob("configs/**/*.yaml")}
    assert expected <= set(map(Path, zipfile.ZipFile(wheel).namelist()))


def test_help_imports_nothing_heavy():
    program = f"""
import contextlib, sys
from opecast.cli import main
main(["--help"])
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
sys.exit(" ".join({{"torch", "lightning", "sklearn", "matplotlib"}} & set(sys.modules)) or 0)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_every_exported_name_resolves():
    names = [".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("opecast/**/__init__.py")]
    packages = map(importlib.import_module, names)
    assert (
        len([getattr(package, name) for package in packages for name in getattr(package, "__all__", ())]) > 70
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_a_python_function(command):
    assert callable(getattr(opecast, command))


@pytest.mark.parametrize("line", ["asses", "assess log.csv", "assess log.csv --nonsense 1"])
def test_a_wrong_command_line_gets_status_2(line, capsys):
    with pytest.raises(SystemExit) as raised:
        main(line.split())
    assert raised.value.code == 2 and capsys.readouterr().err.startswith("opecast: error")


def test_missing_extra_error_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(opecast.InputError, match=r'pip install "\.\[onnx\]"'):
        import_extra("onnxruntime", "onnx")
