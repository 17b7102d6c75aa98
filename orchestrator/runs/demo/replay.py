"""Stands in for compute-sanitizer in the demo. Run by path, it prints what an H100 once printed."""

import sys
from pathlib import Path

RECORDINGS = Path(__file__).with_name("recordings")


def main(arguments: list[str]) -> int:
    if arguments == ["--help"]:
        print((RECORDINGS / "help.log").read_text())
        return 0
    flags = {}
    for argument in arguments:
        name, _, value = argument.partition("=")
        flags[name] = value
    recording = (RECORDINGS / f"{flags['--tool']}.{flags['--gtest_filter']}.log").read_text()
    print(recording.replace("=========", flags["--prefix"]), end="")
    return 1 if "[  FAILED  ]" in recording else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
