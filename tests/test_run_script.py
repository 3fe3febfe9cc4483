"""`./run`'s choice of Python and of CUDA, on a machine made of shell scripts."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOOLS = ("cat", "chmod", "cmp", "cp", "dirname", "grep", "mkdir", "rm")

# It logs what it is asked to install. The questions of `./run` go to a real Python in disguise.
FAKE_PYTHON = """#!/bin/sh
case "$1 ${{2:-}}" in
"--version ") echo Python 3.{minor}.0 ;;
"-c import pip") ;;
-c*) exec {real} -S -c "import sys; sys.version_info = (3, {minor}, 0); {disguise}
$2" ;;
"-m venv")
    for venv; do :; done
    if [ "$3" = --clear ]; then rm -r "$venv"; fi
    mkdir -p "$venv/bin"
    cp "$0" "$venv/bin/python"
    : >"$venv/pyvenv.cfg"
    printf '#!/bin/sh\\necho "3.{minor} ran $*"' >"$venv/bin/charm-jax"
    chmod +x "$venv/bin/charm-jax" ;;
"-m pip") echo "$*" >>{log} ;;
esac
"""
# Standard modules that take long to import, and that `./run` only looks for.
STUBS = "sys.modules.update(ssl=sys, venv=sys, ensurepip=sys)"


class Machine:
    def __init__(self, folder):
        self.folder, self.venv, self.log = folder, folder / "a clone/.venv", folder / "pip.log"
        for name in ("a clone", "shims", "bin"):
            (folder / name).mkdir()
        for name in ("run", "pyproject.toml"):
            shutil.copy(ROOT / name, self.venv.parent)
        for tool in TOOLS:
            (folder / "bin" / tool).symlink_to(shutil.which(tool))

    def script(self, path, text):
        path = self.folder / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return str(path)

    def python(self, minor, path=None, disguise="pass"):
        fields = {"real": sys.executable, "log": self.log, "disguise": f"{STUBS}; {disguise}"}
        return self.script(
            path or f"bin/python3.{minor}", FAKE_PYTHON.format(minor=minor, **fields)
        )

    def gpu(self, driver, capability="9.0"):
        answer = f"case $1 in *driver*) x={driver} ;; *) x={capability} ;; esac; echo $x; echo $x"
        self.script("bin/nvidia-smi", f"#!/bin/sh\n{answer}")

    def run(self, **variables):
        variables["PATH"] = f"{self.folder}/shims:{self.folder}/bin"
        self.log.write_text("")
        command = [self.venv.parent / "run", "doctor"]
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    def installs(self):
        """The extras that one more run installs, if any."""
        assert self.run().returncode == 0
        return self.log.read_text().partition("[")[2].removesuffix("]\n")


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_the_newest_python_that_runs_and_has_wheels_is_taken(machine):
    machine.python(11, "bin/python3")
    machine.python(12)
    machine.script("shims/python3.12", "#!/bin/sh\nexit 127")
    machine.python(13, disguise="sys.modules['ensurepip'] = None")
    machine.python(14, disguise="sys.abiflags = 't'")
    machine.python(15)
    assert machine.run().stdout == "3.12 ran doctor\n"


def test_a_python_that_pyenv_has_but_does_not_select_is_found(machine):
    machine.python(11, "shims/python3")
    machine.script("shims/python3.13", "#!/bin/sh\nexit 127")
    machine.python(13, "pyenv/versions/3.13.0/bin/python3")
    machine.script("bin/pyenv", f"#!/bin/sh\necho {machine.folder}/pyenv")
    assert machine.run().stdout == "3.13 ran doctor\n"


def test_the_variable_overrides_and_an_old_python_is_refused(machine):
    old = machine.python(10)
    for variables, error in (({}, "found no Python 3.11 to"), ({"PYTHON": old}, "is not Python")):
        refused = machine.run(**variables)
        assert refused.returncode == 2 and error in refused.stderr and not machine.venv.exists()
    machine.python(13)
    assert machine.run(PYTHON=machine.python(11)).stdout == "3.11 ran doctor\n"


def test_a_venv_keeps_its_python_and_its_packages_until_that_python_is_gone(machine):
    machine.python(11)
    machine.run()
    (machine.venv / "package").touch()
    newer = machine.python(13)
    (machine.venv.parent / "pyproject.toml").write_text("changed")
    again = machine.run()
    assert again.stdout == "3.11 ran doctor\n" and "A newer Python is installed" in again.stderr
    assert "PYTHON is 3.13 and" in machine.run(PYTHON=newer).stderr
    assert (machine.venv / "package").exists()

    (machine.venv / "bin/python").unlink()
    assert machine.installs() == "test" and not (machine.venv / "package").exists()
    assert machine.run().stdout == "3.13 ran doctor\n"


@pytest.mark.parametrize(
    ("driver", "capability", "extra"),
    [("580.65.06", "10.0", "cuda"), ("575.57", "9.0", "cuda12"), ("580.65.06", "7.0", "cuda12")],
)
def test_cuda_suits_the_driver_and_the_gpu(machine, driver, capability, extra):
    machine.python(12)
    machine.gpu(driver, capability)
    assert machine.installs() == f"test,{extra}"
    assert machine.installs() == ""


def test_a_shared_venv_gets_the_cuda_that_every_node_can_start(machine):
    machine.python(12)
    assert machine.installs() == "test"
    machine.gpu("580.65.06")
    assert machine.installs() == "test,cuda"
    machine.gpu("550.54.15")
    assert machine.installs() == "test,cuda12"
    assert "uninstall --yes jax-cuda13-plugin" in machine.log.read_text()
    machine.gpu("580.65.06")
    assert machine.installs() == ""
