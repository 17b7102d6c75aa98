"""Four nights of a project with a long list of defects, and with tests that end in every way."""

import os
from dataclasses import replace

from cudasan_batch.orchestrator.judge.gate import Tally, concluded
from cudasan_batch.workers.model.finding import Frame
from cudasan_batch.workers.model.note import Note, NoteKind

from .nights import begin, finding, result
from .story import repeated_by

SOURCE = "".join(f"    out[i + {line}] = 0;\n" for line in range(1, 200))
#: These have one helper on their stacks.
GROUP = [f"group{n}" for n in range(5)]
KNOWN = [f"known{n:03}" for n in range(120)]
ASSERTION = "assert {} == 4 <b>"


def commit(night):
    return str(night) * 40


class BusyProject:
    def __init__(self, path):
        self.root, self.store, self.runs = path / "repo", path / "store", []
        self.file = self.root / "src/a.cu"
        self.file.parent.mkdir(parents=True)
        self.file.write_text(SOURCE)
        os.utime(self.file, (0, 0))  # A report quotes only a file that is older than its run.
        rule = "[[triage]]\nfingerprint = '[w]rite'\nowner = '@Sorting'"
        (self.root / "cudasan.toml").write_text(rule)
        (self.root / "CODEOWNERS").write_text("/src/ @kernels @all")

        known = [self.bad("read", f"Old/{name}", name, n + 50) for n, name in enumerate(KNOWN)]
        back = self.bad("read", "Scan.Back", "back", 9, distance=-8)
        earlier = self.bad("read", "Scan.Earlier", "earlier", 8)
        self.night([*known, back, earlier, self.bad("read", "Scan.Gone", "gone", 7)])
        self.night(known, [result("Scan.Back"), result("Scan.Earlier")])
        self.night([*known, earlier], [result("Scan.Back")])
        self.night([*known, earlier, back, *self.new_findings()], self.endings())

    def bad(self, access, test, name, line, distance=0, helper=None, **columns):
        kernel = Frame(f"kernel_{name}", str(self.file), line)
        inlined = [Frame(helper, str(self.file), 190)] if helper else []
        return finding(
            test,
            f"{name}@{line}",
            file=str(self.file),
            device_stack=[*inlined, kernel],
            message=f"Invalid __global__ {access}: Access to 0x7f00 is out of bounds",
            raw=f"the record of line {line}",
            access=access,
            access_bytes=4,
            distance_bytes=distance,
            allocation_bytes=400,
            miss="before-start" if distance < 0 else "past-end",
            **repeated_by([f"{self.root}/unit", test], str(self.root)),
            **columns,
        )

    def new_findings(self):
        return [
            self.bad("write", "Fill/1", "write", 3, distance=32),
            self.bad("write", "Fill/2", "write", 4, distance=64),
            self.bad("read", "Fill/1", "behind", 5, after_fault="write"),
            self.bad("read", "Fill/10", "read", 6, distance=1024),
            *(self.bad("write", f"Tile/{name}", name, 20, helper="store_tile") for name in GROUP),
        ]

    def endings(self):
        def failed(test, reason, **columns):
            command = repeated_by([f"{self.root}/unit", test], str(self.root))
            return result(test, "failed", reason=reason, **command, **columns)

        return [
            result("Scan.Gone"),
            *(failed(f"Sum/{n}", ASSERTION.format(n)) for n in range(2)),
            failed("Sum.Half", "float16 is not float32", fails_without_sanitizer=False),
            *(result(f"Slow/{n}", "timeout", reason="timed out") for n in range(11)),
            *(result(f"Fp8/{n}", "skipped", reason="needs sm_90") for n in range(2)),
            result("Streams.Overlap", "flaky"),
        ]

    def night(self, findings, results=()):
        number = len(self.runs) + 1
        tests = dict.fromkeys(row.test for row in findings)
        results = [*(result(test, "found") for test in tests), *results]
        git = {"git_commit": commit(number), "git_branch": "main", "on_main": True}
        writer = begin(self.store, f"2026-03-0{number} 01:30", root=str(self.root), **git)
        tally = Tally()
        writer.add(results, findings)
        tally.add(results, findings)
        failing = tally.defects - {*KNOWN, "earlier"} if self.runs else tally.defects
        ended = concluded(writer.run, tally, [], failing)
        ended = ended.with_remarks([Note(NoteKind.NO_LEAK_CHECK)])
        writer.publish(replace(ended, status="finished"))
        self.runs.append(ended.run_id)
