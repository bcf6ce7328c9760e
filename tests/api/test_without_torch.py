"""An environment with only what a plain `pip install .` brings."""

import os
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from streaming import assert_close, frames, run_saved, whole

import gatewise


def link_with_requirements(name, folder, extra=""):
    """Links a distribution's installed files into `folder`, so that no registry is needed."""
    found = metadata.distribution(name)
    for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
        if not (folder / top).exists():
            (folder / top).symlink_to(found.locate_file(top))
    for needed in map(Requirement, found.requires or ()):
        if needed.marker is None or needed.marker.evaluate({"extra": extra}):
            link_with_requirements(needed.name, folder)


@pytest.fixture
def packages(tmp_path):
    if os.name == "nt":
        pytest.skip("links need a privilege on Windows")
    venv.create(tmp_path / "venv", symlinks=True)
    folder = next((tmp_path / "venv").rglob("site-packages"))
    link_with_requirements("gatewise", folder)
    return folder


def python(folder, *arguments):
    program = Path(folder, "venv", Path(sys.executable).parent.name, "python")
    return subprocess.run([program, "-I", *arguments], cwd=folder, capture_output=True, text=True)


def test_serving_and_exporting(packages, tmp_path):
    layer, x = torch.nn.GRU(4, 6), frames(5, 1, 4)
    gatewise.save(layer, tmp_path / "model.safetensors")
    np.save(tmp_path / "x.npy", x)
    serve = "import gatewise, numpy as np; s = gatewise.Stream(gatewise.load('model.safetensors'))"
    served = python(tmp_path, "-c", f"{serve}; np.save('y', [s.step(x) for x in np.load('x.npy')])")
    assert served.returncode == 0, served.stderr
    assert_close(np.load(tmp_path / "y.npy"), whole(layer, x))

    export = "-m", "gatewise", "export", "model.safetensors", "-o"
    assert python(tmp_path, *export, "net.o", "--target", "aarch64-linux-gnu").returncode == 0
    assert (tmp_path / "net.o").read_bytes().startswith(b"\x7fELF")
    for arguments, extra in (
        (("-c", "from gatewise import nn"), "torch"),
        (("-c", "import gatewise; gatewise.Classifier"), "tasks"),
        (("-c", "import gatewise; gatewise.Stream('model.onnx')"), "onnx"),
        ((*export, "model.onnx"), "onnx"),
    ):
        assert python(tmp_path, *arguments).stderr.strip().endswith(f'pip install ".[{extra}]"')

    link_with_requirements("gatewise", packages, "onnx")
    assert python(tmp_path, *export, "model.onnx").returncode == 0
    assert_close(run_saved(tmp_path / "model.onnx", x)[0], whole(layer, x))
