"""Needs a GPU. The rate of `submit`, Ray's start included, and of `ctest -T memcheck -j16`."""

import shutil

from common import all_clean, measure, scratch_bench, timed, timing, workloads_binary

CASES, SAMPLE = 5_000, 100

with scratch_bench(standins=False) as bench:
    program = workloads_binary()
    bench.env |= {"WORKLOAD": "small", "CASES": str(CASES)}
    sample = range(0, CASES, CASES // SAMPLE)
    entries = (f'add_test(Case{n} "{program}" --gtest_filter=Work.Case{n})\n' for n in sample)
    bench.write("ctest/CTestTestfile.cmake", "".join(entries))
    bench.write(
        "ctest/DartConfiguration.tcl",
        f"BuildDirectory: {bench.path}/ctest\nMemoryCheckType: CudaSanitizer\n"
        f"MemoryCheckCommand: {shutil.which('compute-sanitizer')}\n",
    )
    theirs = timed([["ctest", "-T", "memcheck", "-j16"]], cwd=bench.path / "ctest", env=bench.env)
    logs = (bench.path / "ctest/Testing/Temporary").glob("MemoryChecker.*.log")
    assert sum("ERROR SUMMARY: 0 errors" in log.read_text() for log in logs) == SAMPLE
    ours = measure(bench, "submit", program).seconds
    all_clean(bench, CASES)
    print(f"ctest:  {SAMPLE} tests in {theirs:.1f} s, {SAMPLE / theirs:.2f} a second")
    print(f"submit: {CASES} tests in {ours:.1f} s, {CASES / ours:.0f} a second", timing(bench))
    print(f"ratio:  {CASES / ours / (SAMPLE / theirs):.0f}")
