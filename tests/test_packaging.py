import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ["orchestrator", "queries", "workers"]


def test_the_wheel_holds_every_file(tmp_path):
    source = tmp_path / "source"
    for name in [*PACKAGES, "src"]:
        built = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=built)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    files = (path.relative_to(source) for name in PACKAGES for path in (source / name).rglob("*.*"))
    expected = {f"cudasan_batch/{path}" for path in files}
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source],
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert expected - set(wheel.namelist()) == set()
