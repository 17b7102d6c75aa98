import pytest

from standins.bench import Bench
from standins.planted import EXAMPLE, SWEEP, build_example


@pytest.fixture
def real(tmp_path):
    return Bench(tmp_path, standins=False)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    return build_example(EXAMPLE, tmp_path_factory.mktemp("build"))


@pytest.fixture(scope="session")
def batched(build, tmp_path_factory):
    """An ordinary sweep of the example project, with which others are compared."""
    bench = Bench(tmp_path_factory.mktemp("batched"), standins=False)
    print(*bench.run("submit", *SWEEP, build / "*_test", code=1))
    return bench
