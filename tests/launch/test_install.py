import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_demo_runs_beside_a_users_own_modules(origin, tmp_path):
    """The committed project goes into an environment of its own, which borrows only the dependencies from this one."""
    environment, work = tmp_path / "environment", tmp_path / "work"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    pip, requirement = [environment / "bin/python", "-m", "pip", "--quiet"], f"git+file://{ROOT}"
    if origin == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, requirement], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--ignore-installed", requirement], check=True)

    (work / "shards").mkdir(parents=True)
    for name in "models.py", "shards/__init__.py", "trainer.py", "launch.py":
        (work / name).write_text("raise SystemExit('the user\\'s own module was imported')")
    script = "import leafgrid.models; print(leafgrid.models.__file__)"
    assert subprocess.check_output([pip[0], "-c", script], cwd=work, text=True).startswith(str(environment))
    done = subprocess.run([environment / "bin/leafgrid", "demo"], cwd=work, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "synthetic" in done.stdout
    assert list(work.glob("leafgrid-demo/classify/runs/report.html"))
