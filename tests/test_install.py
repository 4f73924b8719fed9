"""`pip install` of a checkout, a wheel and a git URL gives a package that trains a model, with nvcc and without."""

import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
NVCC = shutil.which("nvcc")
REPORT = """
from pathlib import Path
import attnmask, attnmask.bench, attnmask.triton_kernels
from attnmask.backends.cuda import runtime
try:
    print(attnmask.__file__, Path(runtime.extension().__file__).is_relative_to(Path(attnmask.__file__).parent))
except ImportError:
    print(attnmask.__file__, False)
"""


def run(*command, cwd=None, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def environment(with_nvcc):
    ours = ("ATTNMASK_", "CUDACXX", "PYTHONPATH")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    # A compiler that does not exist, since nvcc may share its folder with git.
    return env | ({"ATTNMASK_STRICT": "1"} if with_nvcc else {"CUDACXX": "no-nvcc"})


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The working tree as a fresh repository, so that builds leave nothing behind in the real one."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in ("init",), ("add", "."), (*identity, "commit", "--no-gpg-sign", "--message=Test"):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """A new environment that borrows this one's dependencies."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder


@pytest.fixture
def python(venv):
    yield venv / "bin/python"
    run(venv / "bin/python", "-m", "pip", "uninstall", "--yes", "attnmask")


# The kernels are compiled once, by the route that needs the most to be right: from the source distribution.
@pytest.mark.parametrize(
    ("source", "with_nvcc"), [("wheel", False), ("checkout", False), ("git", False), ("wheel", True)]
)
def test_an_install_trains_a_model(source, with_nvcc, checkout, python, tmp_path):
    if with_nvcc and NVCC is None:
        pytest.skip("needs nvcc")
    pip, build_env = (python, "-m", "pip", "--no-cache-dir"), environment(with_nvcc)
    target = f"git+file://{checkout}" if source == "git" else checkout
    if source == "wheel":  # by way of the source distribution, as a release is made
        run(sys.executable, "-m", "build", "--outdir", tmp_path, checkout, env=build_env)
        (target,) = tmp_path.glob("*.whl")
        assert target.stat().st_size < 20e6
        assert target.name.endswith("py3-none-any.whl") != with_nvcc
        assert {name.partition("/")[0].partition("-")[0] for name in zipfile.ZipFile(target).namelist()} == {"attnmask"}
    run(*pip, "install", "--no-deps", "--ignore-installed", target, env=build_env)

    elsewhere = {"cwd": tmp_path, "env": environment(with_nvcc=False)}
    location, has_kernels = run(python, "-c", REPORT, **elsewhere).rsplit(maxsplit=1)
    assert Path(location).is_relative_to(python.parents[1])
    assert has_kernels == str(with_nvcc)
    assert "loss" in run(python, shutil.copy(ROOT / "examples/train_packed.py", tmp_path), "--steps", "2", **elsewhere)


def test_kernels_that_were_asked_for_are_not_left_out():
    env = environment(with_nvcc=False) | {"ATTNMASK_CUDA": "1"}
    result = subprocess.run([sys.executable, "setup.py", "--name"], cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode and "nvcc is not on PATH" in result.stderr
