import pytest

from cudasan_batch.workers.node.installation import source_digest

MODULES = {"__init__.py": "", "workers/worker.py": "one"}


def install(package, files):
    for name, text in files.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(text)
    return package


@pytest.mark.parametrize(
    ("files", "is_same"),
    [
        ({**MODULES, "workers/__pycache__/worker.pyc": "", "workers/.#worker.py": ""}, True),
        ({**MODULES, "workers/worker.py": "two"}, False),
        ({**MODULES, "workers/added.py": ""}, False),
        ({"__init__.py": "", "workers/renamed.py": "one"}, False),
    ],
)
def test_only_the_modules_make_the_digest(tmp_path, files, is_same):
    one = source_digest(install(tmp_path / "one", MODULES))
    other = source_digest(install(tmp_path / "other", files))
    assert (one == other) == is_same


def test_a_checkout_with_linked_folders_has_the_digest_of_its_wheel(tmp_path):
    wheel = install(tmp_path / "wheel", MODULES)
    checkout = install(tmp_path / "checkout", {"__init__.py": ""})
    (checkout / "workers").symlink_to(wheel / "workers")
    assert source_digest(checkout) == source_digest(wheel)
