"""A wheel, an sdist and a git URL, each in an environment that has never seen the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from overlap.libraries import wheel_mix

ROOT = Path(__file__).parents[1]
NAME = "comm-gemm-overlap"
OUTSIDE = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}


def call(folder, *command):
    done = subprocess.run(command, cwd=folder, env=OUTSIDE, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-5000:]
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Of the working tree, whether or not it is committed."""
    folder = tmp_path_factory.mktemp("sources")
    tree = folder / "tree"
    left_out = shutil.ignore_patterns(".*", "build", "dist", "__pycache__", "*.so")
    shutil.copytree(ROOT, tree, ignore=left_out)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--message=tree"]):
        call(tree, *git, *words)
    call(folder, sys.executable, "-m", "build", f"--outdir={folder}", tree)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    yield {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+{tree.as_uri()}"}
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def with_dependencies(tmp_path_factory, sources):
    """Only those that the package declares. They are 5 GB, so the environments share them."""
    folder = tmp_path_factory.mktemp("dependencies")
    call(folder, sys.executable, "-m", "venv", folder)
    call(folder, "bin/pip", "install", "--no-compile", sources["wheel"])
    call(folder, "bin/pip", "uninstall", "--yes", NAME)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.full
@pytest.mark.parametrize(
    ("source", "extra"), [("wheel", "cu13"), ("sdist", "mpi"), ("git", "cu12")]
)
def test_it_installs_and_runs(sources, with_dependencies, tmp_path, request, source, extra):
    environment = tmp_path / "environment"
    shutil.copytree(with_dependencies, environment, symlinks=True, copy_function=os.link)
    request.addfinalizer(lambda: shutil.rmtree(environment))
    python, overlap = environment / "bin/python", environment / "bin/overlap"
    call(tmp_path, python, "-m", "pip", "install", f"{NAME} @ {sources[source]}")
    (package,) = environment.glob("lib/*/site-packages/overlap")
    assert {"py.typed", "_C.pyi"} <= {path.name for path in package.iterdir()}
    assert str(package) in call(tmp_path, python, "-c", "import overlap; print(overlap._C)")
    assert " 0 failed" in call(tmp_path, overlap, "check", "--nproc", "2", "--device=cpu")
    assert "mlp out" in call(tmp_path, overlap, "bench", "--nproc", "2", "--device=cpu")

    # The package is there already, so this adds only the extra.
    call(tmp_path, python, "-m", "pip", "install", "--no-compile", f"{NAME}[{extra}]")
    installed = call(tmp_path, python, "-m", "pip", "list")
    wanted = ["mpi4py"] if extra == "mpi" else [f"cublasmp-{extra}", f"nvshmem-{extra}"]
    assert all(name in installed for name in wanted)
    call(tmp_path, overlap, "info", "--device=cpu", "--json=info.json")
    (info,) = json.loads((tmp_path / "info.json").read_text())["runs"]
    foreign = extra not in ("mpi", f"cu{info['versions']['CUDA'][:2]}")
    assert info["wheels"]["CUDA"].startswith("MIXED") == foreign


def test_a_mix_of_wheels_is_reported_with_its_remedy(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr("importlib.metadata.version", lambda name: "2.30.7")
    own = {"nvidia-nccl-cu13", "nvidia-cublas", "numpy"}
    assert wheel_mix(own) is None
    assert wheel_mix(own | {"nvidia-nccl-cu12", "nvidia-cublasmp-cu12"}).endswith(
        "pip uninstall nvidia-cublasmp-cu12 nvidia-nccl-cu12 && "
        "pip install --force-reinstall --no-deps nvidia-nccl-cu13==2.30.7"
    )
