"""The converted findings of old runs are kept, and a copy never changes what a store shows."""

import shutil
from datetime import timedelta

import pytest

from cudasan_batch.queries.read.user_sql import open_views
from cudasan_batch.queries.store import old_cache, old_findings, old_runs, prune
from cudasan_batch.queries.store.reader import Store
from standins.bench import DATA

EVERYTHING = "FROM findings ORDER BY run_id, test_key, fingerprint, line"


def findings(path):
    store = Store(path, pytest.fail)
    return store.findings(store.catalog.runs).rows(EVERYTHING)


def copies(path):
    return sorted(path.glob("cache/converted/*/*/findings.parquet"))


@pytest.fixture(scope="module")
def expected():
    return findings(DATA / "release-6108659/finished")


@pytest.fixture
def store(tmp_path, monkeypatch, expected):
    monkeypatch.setattr(old_cache, "_SMALLEST_BYTES", 0)
    return shutil.copytree(DATA / "release-6108659/finished", tmp_path / "it's [a] store")


def test_a_second_reading_parses_nothing_and_shows_the_same(store, expected, monkeypatch):
    assert findings(store) == expected
    monkeypatch.setattr(old_findings, "_parsed_records", pytest.fail)
    assert findings(store) == expected
    sandbox = open_views(Store(store, pytest.fail), sandbox=True)
    assert sandbox.sql(EVERYTHING).fetchall() == expected


def test_a_damaged_copy_is_replaced(store, expected):
    findings(store)
    first, _ = copies(store)
    first.write_bytes(b"damaged")
    assert findings(store) == expected
    assert [copy.read_bytes()[:4] for copy in copies(store)] == [b"PAR1", b"PAR1"]


def test_a_copy_is_not_used_once_old_runs_read_differently(store, monkeypatch):
    findings(store)
    monkeypatch.setattr(old_runs, "_RULES_VERSION", "later")
    findings(store)
    assert len(copies(store)) == 4


def test_a_store_whose_cache_cannot_be_written_is_read_all_the_same(store, expected):
    (store / "cache").touch()
    assert findings(store) == expected


def test_pruning_a_run_removes_its_copy_and_disturbs_no_reader_of_another(store, expected):
    findings(store)
    opened = Store(store, pytest.fail)
    _, kept = opened.catalog.runs
    reader = opened.findings([kept])
    prune.remove(opened, prune.choose(opened, timedelta(), {kept}, whole_runs=True))
    assert [copy.parents[1].name for copy in copies(store)] == [kept]
    assert reader.rows(EVERYTHING) == [row for row in expected if kept in row]
