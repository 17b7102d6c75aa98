"""Stands in for compute-sanitizer in the demo. Run by path, it prints what an H100 once printed."""

import sys
from pathlib import Path

RECORDINGS = Path(__file__).with_name("recordings")


def main(arguments: list[str]) -> int:
    if arguments == ["--help"]:
        print((RECORDINGS / "help.log").read_text())
        return 0
    flags = {name: value for name, _, value in (each.partition("=") for each in arguments)}
    text = (RECORDINGS / f"{flags['--tool']}.{flags['--gtest_filter']}.log").read_text()
    print(text.replace("=========", flags["--prefix"]), end="")
    return int("[  FAILED  ]" in text)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
