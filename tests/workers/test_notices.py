"""The sanitizer's word on itself is no defect. The classes are model-labelled."""

import pytest

from cudasan_batch.workers.sanitizer.notices import Notice
from standins.bench import DATA
from standins.logs import findings, prefixed, sessions, verdict

MORE = DATA / "recordings/more"
LAUNCH = ["Launch #1", "  Kernel: _Z1kv", "  Grid:   (1, 1, 1)", ""]
UNTRACKED = "Internal Sanitizer Error: The Sanitizer encountered an error while launching k"
RECOMPILING = "CUDA API Warning: Selective device code recompilation in progress."
IMEX = "CUDA API Error: Fabric handle support is dependent on IMEX channels."
CLASSES = {
    Notice.PROCESS_UNCHECKED: [
        "Error: CUDA initialized before the Sanitizer.",
        "Error: GPU debugging features are disabled.",
        "Error: Device not supported.",
        "Error: Confidential compute mode detected.",
        "Warning: Confidential compute developer mode detected.",
        "Error: Protected memory mode detected.",
        "Error: Failed to initialize mobile debugger interface.",
        "Error: Detected an unsupported driver version.",
        "Error: CUDA Dynamic Parallelism is not supported",
        "Warning: Detected an OptiX workload.",
        "Warning: Stream-ordered allocations race detection is not supported",
        "Warning: Detected a failure to track a kernel launch.",
        "Internal Sanitizer Error: The Sanitizer failed to handle a hardware exception.",
        "Sanitizer injection library failed to initialize.",
        "Error: Could not connect to target",
        "Error launching target app.",
        "Failed to access the temporary directory.",
        "Failed to read suppression file a.xml",
        "Some options are not supported by the target",
    ],
    Notice.TEST_UNCHECKED: [
        f"{UNTRACKED} (An unknown internal error has occurred)",
        "Warning: Error buffer overflow has been detected.",
        "Warning: Detected overflow of tracked cuda::barrier structures.",
        "Warning: Detected possible deadlock in synchronization call.",
        "Warning: Not all records were printed",
        "Error in printing record",
        "Unknown record type 40",
        "ERROR SUMMARY: 1,024 errors were not printed.",
    ],
    Notice.OUT_OF_MEMORY: [f"{UNTRACKED} (Unable to allocate enough memory)"],
    Notice.HAZARD_CAP: ["Warning: Maximum number of hazards reached."],
    Notice.REMARK: [
        "Launch #12 (filtered: excluded by name)",
        "Cuda::barrier arrive called by threads starting at (0,0,0)",
        "Variable environment CUDA_COREDUMP_PIPE is not supported",
        "Generating coredump file core.1",
        "It can be loaded in the debugger",
        "cuda-gdb -ex 'target cudacore core.1'",
        "Warning: Failed to generate coredump.",
        RECOMPILING,
        IMEX,
        "Default timeout can be adjusted",
        "Try using --racecheck-num-hazards",
        "Failed to initialize default locale",
        "Error: Failed to write XML report file 'a.xml'",
        "Process ID:             4711",
        "Target application:     ./app",
    ],
}


@pytest.mark.parametrize(
    ("notice", "message"), [(notice, each) for notice in CLASSES for each in CLASSES[notice]]
)
def test_a_message_about_the_sanitizer_has_its_class(notice, message):
    text = prefixed(message, "", "ERROR SUMMARY: 0 errors")
    (session,) = sessions(text)
    assert (session.notices, session.occurrences) == ({notice, Notice.SUMMARY}, {})
    assert verdict(text) == ("unchecked" if notice.is_loss else "clean")


@pytest.mark.parametrize(
    "message",
    [
        "Warning: Something that no release has said yet",
        "Internal system failure of a new sort",
        "Launch failed",
    ],
)
def test_any_other_message_is_kept_as_a_finding(message):
    (finding,) = findings(prefixed("COMPUTE-SANITIZER", message))
    assert finding.record.kind == "other"


@pytest.mark.parametrize(
    ("lines", "missing"),
    [
        ([*LAUNCH, "ERROR SUMMARY: 1 error"], False),
        ([*LAUNCH, "ERROR SUMMARY: 2 errors"], True),
        ([*LAUNCH, "RACECHECK SUMMARY: 1 hazard displayed (0 errors, 0 warnings)"], False),
        ([*LAUNCH, "RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)"], True),
        (["Info: Race reported", "RACECHECK SUMMARY: 1 hazard displayed (1 error)"], True),
        (["Warning: Failed to generate coredump.", "ERROR SUMMARY: 1 error"], False),
        ([RECOMPILING, IMEX, "ERROR SUMMARY: 2 errors"], False),
        ([RECOMPILING, IMEX, "ERROR SUMMARY: 3 errors"], True),
        (["Generating coredump file core.1", "ERROR SUMMARY: 1 error"], True),
        ([*CLASSES[Notice.OUT_OF_MEMORY], "ERROR SUMMARY: 1 error"], False),
        ([*CLASSES[Notice.HAZARD_CAP], "RACECHECK SUMMARY: 1 hazard (1 warning)"], False),
        (["Illegal instruction", *["ERROR SUMMARY: 1 error"] * 2], True),
        ([*["Illegal instruction"] * 2, *["ERROR SUMMARY: 1 error"] * 2], False),
    ],
)
def test_the_summary_tells_whether_records_are_missing(lines, missing):
    (session,) = sessions(prefixed(*lines))
    assert (Notice.TEST_UNCHECKED in session.notices) == missing


@pytest.mark.parametrize(
    ("name", "expected", "losses", "messages"),
    [
        ("memcheck.launches", "clean", set(), []),
        ("memcheck.launches_excluded", "clean", set(), []),
        ("racecheck.launches", "clean", set(), []),
        ("memcheck.launch_timeout", "unchecked", {Notice.PROCESS_UNCHECKED}, []),
        ("memcheck.tool_out_of_memory", "unchecked", {Notice.OUT_OF_MEMORY}, []),
        # These two programs make their errors on purpose.
        ("memcheck.py_torch_assert_in_child", "findings", set(), ["warp assert"]),
        ("memcheck.py_torch_expected_oom", "findings", set(), ["cudaMalloc 2"]),
    ],
)
def test_a_recording_yields_no_defect_of_the_sanitizers_making(name, expected, losses, messages):
    text = (MORE / f"{name}.log").read_text()
    (session,) = sessions(text)
    assert [finding.record.subtype for finding in findings(text)] == messages
    assert {notice for notice in session.notices if notice.is_loss} == losses
    assert verdict(text) == expected


def test_a_remark_of_the_driver_neither_hides_a_failed_call_nor_doubles_it():
    frame = "    Host Frame: grow() in a.cu:7 [0x1] in app"
    explanation = "CUDA API Error: The handle type is not permitted"
    call = "Program hit CUDA_ERROR_NOT_PERMITTED (error 800) on CUDA API call to cuMemCreate."
    text = prefixed(explanation, frame, IMEX, frame, call, frame, "ERROR SUMMARY: 3 errors")
    assert [finding.record.subtype for finding in findings(text)] == ["cuMemCreate 800"]


def test_an_xml_report_classes_its_messages_too():
    what = "<what><text>CUDA Dynamic Parallelism is not supported</text></what>"
    report = f"<ComputeSanitizerOutput><record>{what}</record></ComputeSanitizerOutput>"
    assert (findings(report), verdict(report)) == ([], "unchecked")
