"""Pool allocators: what a test's libraries are told, and tests that cannot do without theirs."""

import json

import pytest

from standins.bench import CLEAN, OVERRUN
from standins.in_process import sweep

UNINITIALIZED = "@cuda now initcheck.uninit_read"
CUDA, GENERIC = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
OURS, OWN = "backend:cudaMallocAsync", "roundup_power2_divisions:[64:8,128:2]"
#: Each reads its settings as it is imported.
LIBRARIES = {
    "torch": "seen = {k: v for k, v in os.environ.items() if k.startswith('PYTORCH_')}",
    "jax": "seen = os.getenv('XLA_PYTHON_CLIENT_ALLOCATOR')",
    "cupy": "seen = 'pool'\nclass cuda:\n malloc_async = 'async'\n"
    " def set_allocator(new): globals()['seen'] = new",
}


def python(bench, source, **flags):
    for name, body in LIBRARIES.items():
        bench.write(f"{name}/__init__.py", f"import os\nfrom . import memory\n{body}")
        bench.write(f"{name}/memory.py", "")
    bench.write("run.py", f"import json, os\nprint('{CLEAN}', flush=True)\n{source}")
    return sweep(bench, "python run.py", **flags)


def seen_by_libraries(bench, settings="", before=""):
    dump = "json.dump([torch.seen, jax.seen, cupy.seen], open('seen', 'w'))"
    swept = python(bench, f"{before}\nimport cupy, jax, torch\n{dump}", settings=settings)
    return json.loads((bench.path / "seen").read_text()), " ".join(swept.run.notes)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [("", [{CUDA: OURS}, "cuda_async", "async"]), ("keep_pools = true", [{}, None, "pool"])],
)
def test_allocators_are_stream_ordered_unless_pools_are_kept(bench, settings, expected):
    seen, notes = seen_by_libraries(bench, settings)
    assert (seen, "off for CuPy, JAX, PyTorch" in notes) == (expected, not settings)


@pytest.mark.parametrize(
    ("inherited", "stated", "expected"),
    [
        ({CUDA: f"backend:native, {OWN}"}, {}, {CUDA: f"{OWN},{OURS}"}),
        ({GENERIC: OWN}, {}, dict.fromkeys([CUDA, GENERIC], f"{OWN},{OURS}")),
        ({CUDA: "max_split_size_mb:64"}, {CUDA: OWN}, {CUDA: f"{OWN},{OURS}"}),
        ({}, {GENERIC: OWN}, dict.fromkeys([CUDA, GENERIC], f"{OWN},{OURS}")),
        ({}, {GENERIC: "backend:native"}, {GENERIC: "backend:native"}),
        ({}, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "0"}, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "0"}),
    ],
)
def test_pytorchs_other_options_are_kept_and_a_stated_choice_wins(
    bench, inherited, stated, expected
):
    bench.env |= inherited
    settings = "".join(f"env.{name} = '{value}'\n" for name, value in stated.items())
    (seen, *_), notes = seen_by_libraries(bench, settings)
    assert (seen, "PyTorch" in notes) == (expected, CUDA in expected)


def test_a_program_that_assigns_the_variables_does_not_get_its_pool_back(bench):
    before = f"os.environ.update({CUDA}='{OWN}', XLA_PYTHON_CLIENT_ALLOCATOR='platform')"
    seen, _ = seen_by_libraries(bench, before=before)
    assert seen[:2] == [{CUDA: f"{OWN},{OURS}"}, "cuda_async"]


def test_a_test_that_needs_its_pool_passes_and_says_what_may_be_hidden(bench):
    source = f"import torch\nassert torch.seen == {{'{CUDA}': '{OWN}'}}"
    swept = python(bench, source, settings=f"fail_on_flaky = true\nenv.{CUDA} = '{OWN}'")
    (row,) = swept.rows
    assert (swept.code, row.outcome, row.needs_pools, row.complete) == (0, "passed", True, False)
    assert "overruns may be hidden" in row.reason and OURS not in row.command
    assert any("overruns in them may be hidden" in note for note in swept.run.notes)


def test_what_was_found_without_the_pool_is_kept(bench):
    source = f"import torch\nif torch.seen: print('{UNINITIALIZED}'); exit(1)"
    swept = python(bench, source, tools=["initcheck"])
    assert (swept.code, swept.rows[0].needs_pools, len(swept.findings)) == (1, True, 1)


@pytest.mark.parametrize(
    ("source", "processes", "code"),
    [
        ("import torch; exit(1)", 4, 4),
        ("exit(1)", 3, 4),
        ("import torch\nif torch.seen: os.abort()", 3, 3),
        (f"import torch\nif torch.seen: print('{OVERRUN}'); exit(1)", 1, 1),
    ],
    ids=["it fails either way", "it has no pool", "it crashes", "it faults"],
)
def test_a_pool_excuses_nothing_else(bench, source, processes, code):
    swept = python(bench, source)
    assert (swept.code, len(swept.batches), swept.rows[0].needs_pools) == (code, processes, False)
    assert (OURS in swept.rows[0].command) == ("torch" in source)


def test_a_binary_that_needs_its_pool_loses_our_argument(bench):
    needs = "sh ! grep -qa rmm_mode /proc/$PPID/cmdline"
    suite = bench.gtest({"A.Needs": [CLEAN, needs], "A.Other": CLEAN})
    suite.write_bytes(suite.read_bytes() + b"rmm_mode\0cugraph")
    swept = sweep(bench, suite)
    assert (swept.code, [row.test for row in swept.rows if row.needs_pools]) == (0, ["A.Needs"])
