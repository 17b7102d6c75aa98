"""Where the store is, if nobody names one."""

from pathlib import Path

STORE_NAME = ".cudasan"


def up_to_repository_root(start: Path) -> list[Path]:
    """Return the directories in which a project's settings may be, the nearest first."""
    directories = []
    for directory in (start, *start.parents):
        directories.append(directory)
        if (directory / ".git").exists():
            break
    return directories


def _holds_settings(directory: Path) -> bool:
    if (directory / "cudasan.toml").exists():
        return True
    project = directory / "pyproject.toml"
    return project.is_file() and b"tool.cudasan" in project.read_bytes()


def project_store(start: Path) -> Path:
    """Return the store beside the nearest settings.

    A project without settings has the nearest store in its repository, or else one in `start`.
    """
    directories = up_to_repository_root(start)
    for directory in directories:
        if _holds_settings(directory):
            return directory / STORE_NAME
    if (directories[-1] / ".git").exists():
        for directory in directories:
            if holds_store(directory / STORE_NAME):
                return directory / STORE_NAME
    return start / STORE_NAME


def holds_store(directory: Path) -> bool:
    return (directory / "format").exists() or (directory / "runs").is_dir()


def default_store(start: Path) -> Path:
    """Return the project's store, unless `start` has one, whose history would then be lost."""
    own = start / STORE_NAME
    return own if holds_store(own) else project_store(start)
