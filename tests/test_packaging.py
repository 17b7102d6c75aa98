import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ["orchestrator", "queries", "workers"]


def test_the_wheel_holds_every_file(tmp_path):
    source = tmp_path / "source"
    for name in [*PACKAGES, "namespace"]:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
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


def test_workers_and_queries_import_no_other_package_of_ours():
    for path in [*ROOT.glob("workers/**/*.py"), *ROOT.glob("queries/**/*.py")]:
        depth = len(path.relative_to(ROOT).parents) - 1
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= depth and not (node.module or "").startswith(
                    "cudasan_batch"
                ), path
