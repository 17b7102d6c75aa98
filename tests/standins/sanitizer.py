"""Stands in for compute-sanitizer: runs the real program, and prints recorded reports on its cue.

A cue is a line that the program writes to descriptor $STANDIN_FD:

    @cuda                 a CUDA call
    @cuda now NAME        the records of recording NAME, if it was made with this tool
    @cuda late NAME       the same, from a kernel that is reported at the next CUDA call, or at exit
    @cuda edge NAME       the same, but only with padding
    @cuda flood NAME      its first record, without end
    @cuda leak CALLER     a leak at exit, allocated from this function, or recorded at this path
    @cuda handle CALLER   the same, but once in a process
    @cuda fault           a fault that only the driver's log mentions
    @cuda driver CODE     the driver's log of a call that returns this error
    @cuda say TEXT        one of the sanitizer's own messages
    @cuda hazards COUNT   that many hazards of racecheck, which may be over its cap
    @cuda races COUNT KERNEL   a race of that many hazards, cut at the cap with no warning
    @cuda half NAME       the first line of a record, and no more of it
    @cuda unprinted       a record that is only counted
    @cuda slowly          a first CUDA call that comes after a minute
    @cuda malloc          an allocation that fails, and the API errors that follow from that
    @cuda large           the same, but only with over 512 bytes of padding
    @cuda greedy          a launch that the sanitizer lacks memory for, unless it synchronizes
    @cuda early [own]     a use before allocation, under cudaMallocAsync or with `own`
    @cuda launch SYMBOL [BLOCKS [TIMES]]   launches of this kernel
    @cuda on STREAM SYMBOL [FRAME|...]     a launch on this stream, perhaps with these host frames

NAME:KERNEL renames the recording's functions, which makes it another defect.
A file in $STANDIN_STATE named UUID.blind makes that GPU report nothing. With UUID.exclusive, it is
in exclusive-process mode: a process that finds another one there gets error 46.
One named 2026.4 gives the options of that release.
"""

# The tests start this thousands of times, and importing `re` or `subprocess` would double its cost.
import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
RECORDINGS = os.path.join(HERE, "..", "data", "recordings", "2025.3")
DEMO = os.path.join(HERE, "..", "..", "orchestrator", "runs", "demo", "recordings")
WILD = os.path.join(HERE, "..", "data", "wild-logs")
PREFIX = "========="
#: SIGPIPE and SIGXFSZ, which Python ignores and the program must not.
IGNORED = (13, 25)
OUT_OF_MEMORY = 'cudaErrorMemoryAllocation (error 2) due to "out of memory"'
UNAVAILABLE = 'cudaErrorDevicesUnavailable (error 46) due to "busy or unavailable"'
TOO_EARLY = "is potentially made before memory is allocated"
UNTRACKED_LAUNCH = (
    "Internal Sanitizer Error: The Sanitizer encountered an error while launching k and didn't"
    " track the launch. Errors might go undetected. (Unable to allocate enough memory to perform"
    " the requested operation)"
)
AFTER_A_SIGNAL = (
    "The application may have hit an error when dereferencing Unified Memory from the host. Please"
    " rerun the application under cuda-gdb or a host debugger to catch host side errors."
)
HAZARD_CAP = "NV_COMPUTE_SANITIZER_MAX_RACECHECK_HAZARDS"


def read(*path):
    with open(os.path.join(*path), encoding="utf-8") as file:
        return file.read()


def renamed(record, kernel):
    import re

    return re.sub(r"zoo::\w+", kernel, record)


def counted(number, noun):
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def first_gpu():
    name = os.environ["CUDA_VISIBLE_DEVICES"].partition(",")[0]
    return f"GPU-{name}{name}-standin" if name.isdecimal() else name


def take_gpu():
    """Lock an exclusive GPU until this process ends, and tell whether that was possible."""
    path = os.path.join(os.environ["STANDIN_STATE"], first_gpu())
    if os.path.exists(f"{path}.exclusive"):
        try:
            os.lockf(os.open(f"{path}.exclusive", os.O_RDWR), os.F_TLOCK, 0)
        except OSError:
            with open(f"{path}.refused", "a") as refused:
                print(sys.argv[-1], file=refused)
            return False
    return True


def records(name):
    path = name if os.path.isabs(name) else os.path.join(RECORDINGS, name)
    lines = [line for line in read(f"{path}.log").splitlines(True) if line.startswith(PREFIX)]
    text = "".join(line for line in lines if "COMPUTE-SANITIZER" not in line)
    text = text.replace(f"{PREFIX}\n", f"{PREFIX} \n")
    return [each + f"{PREFIX} \n" for each in text.split(f"{PREFIX} \n")[:-1]]


class Session:
    def __init__(self, flags):
        self.flags = flags
        self.tool = flags["--tool"]
        self.used_cuda = False
        self.dead = False
        self.past_faults = flags.get("--destroy-on-device-error") == "kernel"
        self.print_limit = int(flags.get("--print-limit", 100))
        #: The first line of each record so far, without its prefix.
        self.headers = []
        self.late = []
        self.leaks = []
        self.hazards_left = int(os.environ.get(HAZARD_CAP, 10**7))
        gpu = first_gpu()
        self.blind = os.path.exists(os.path.join(os.environ["STANDIN_STATE"], f"{gpu}.blind"))

    def write(self, text):
        sys.stdout.buffer.write(text.replace(PREFIX, self.flags["--prefix"]).encode())
        sys.stdout.buffer.flush()

    def say(self, message):
        self.write(f"{PREFIX} {message}\n")

    def launch(self, symbol, blocks="2", times="1"):
        if "--dump-kernel-launches" not in self.flags or self.dead:
            return
        excluded = self.flags.get("--kernel-name-exclude", "kns= ").removeprefix("kns=") in symbol
        recording = "memcheck.launches_excluded" if excluded else "memcheck.launches"
        record = records(f"{RECORDINGS}/../more/{recording}")[0]
        for _ in range(int(times)):
            self.report(record.replace("_Z4fillIfEvPT_", symbol).replace("(2, ", f"({blocks}, "))

    def launch_on(self, stream, symbol, frames=""):
        if "--dump-kernel-launches" not in self.flags:
            return
        record = records(f"{RECORDINGS}/../more/memcheck.launches")[0]
        record = record.replace("_Z4fillIfEvPT_", symbol).replace("0x55d45ff57320", stream)
        if frames:
            first = "void fill<float>(float*) [0x95bb] in graph"
            record = record.replace(first, frames.replace("|", f"\n{PREFIX}         Host Frame: "))
        self.report(record)

    def races(self, count, kernel):
        if hazards := min(int(count), self.hazards_left):
            self.hazards_left -= hazards
            record = renamed(records("racecheck.race_read_write")[0], kernel)
            self.report(record.replace("[1024 ", f"[{hazards} "))

    def early_use(self, always):
        stream_ordered = always or "cudaMallocAsync" in os.environ.get(
            "PYTORCH_CUDA_ALLOC_CONF", ""
        )
        if stream_ordered and self.flags.get("--track-stream-ordered-races") == "all":
            self.report(records("memcheck.global_write")[0].replace("is out of bounds", TOO_EARLY))
            self.dead = not self.past_faults

    def report(self, record):
        if self.flags.get("--show-backtrace") == "device":
            lines = record.splitlines(True)
            record = "".join(s for s in lines if "Host Frame" not in s and "Saved host" not in s)
        self.headers.append(record.partition("\n")[0].removeprefix(f"{PREFIX} "))
        if not self.print_limit or len(self.headers) <= self.print_limit:
            self.write(record)

    def replay(self, cue):
        name, _, kernel = cue.partition(":")
        if self.past_faults and name == "memcheck.two_bugs":
            name += "_keep_going"
        if os.path.basename(name).startswith(self.tool) and not self.dead and not self.blind:
            for record in records(name):
                if self.past_faults and "cudaErrorLaunchFailure" in record:
                    continue
                self.report(renamed(record, kernel) if kernel else record)
                fault = "Invalid __" in record and not self.past_faults
                self.dead |= fault or "Barrier error" in record

    def cue(self, verb="", argument=""):
        self.used_cuda = True
        while self.late:
            self.replay(self.late.pop(0))
        if verb == "late" and "--force-blocking-launches" not in self.flags:
            self.late.append(argument)
        elif verb in ("now", "late") or (verb == "edge" and int(self.flags.get("--padding", 0))):
            self.replay(argument)
        elif verb == "flood":
            while argument.startswith(self.tool):
                self.report(records(argument)[0])
        elif verb == "leak" or (verb == "handle" and argument not in self.leaks):
            self.leaks.append(argument)
        elif verb == "fault" and self.tool != "memcheck":
            self.dead = True
            if os.environ.get("CUDA_LOG_FILE") == "stderr":
                log = read(HERE, "..", "data", "traps", "racecheck.silent_fault.log")
                self.write(next(line for line in log.splitlines(True) if "Returning 700" in line))
        elif verb == "driver" and os.environ.get("CUDA_LOG_FILE") == "stderr":
            self.write(f"[CUDA][E] Returning {argument} (CUDA_ERROR_{argument}) from cuCall\n")
        elif verb == "slowly" and self.flags.get("--launch-timeout") != "0":
            self.say("Error: No attachable process found. compute-sanitizer timed-out.")
        elif verb == "half":
            self.write(records(argument)[0].splitlines(True)[0])
        elif verb == "unprinted":
            self.headers.append("")
        elif verb == "early":
            self.early_use(always=argument == "own")
        elif verb == "greedy" and "--force-synchronization-limit" not in self.flags:
            self.report(f"{PREFIX} {UNTRACKED_LAUNCH}\n{PREFIX} \n")
        elif verb == "malloc" or (verb == "large" and int(self.flags.get("--padding", 0)) > 512):
            self.replay("memcheck.api_error")
        elif verb == "hazards" and int(argument) > self.hazards_left:
            self.report(records(f"{WILD}/more/hazard-cap")[1])
        elif verb == "races":
            self.races(*argument.split())
        elif verb == "launch":
            self.launch(*argument.split())
        elif verb == "on":
            self.launch_on(*argument.split(maxsplit=2))
        elif verb == "say":
            self.say(argument)

    def end_forked_process(self):
        """The next process has a context of its own."""
        while self.late:
            self.replay(self.late.pop(0))
        self.dead = False

    def finish(self, status):
        """Print what the real tool prints once the program has ended, and return an exit status."""
        checks_leaks = self.flags.get("--leak-check") == "full"
        if status < 0:
            self.say("Error: process didn't terminate successfully")
            self.say(f"    {AFTER_A_SIGNAL}")
        elif self.tool != "racecheck":
            for cue in self.late:
                self.replay(cue)
        if status >= 0 and checks_leaks:
            for caller in self.leaks:
                name = caller if os.path.isabs(caller) else "memcheck.leak"
                self.report(records(name)[0].replace("leak_here", caller))
        if not self.used_cuda:
            return self.finish_without_cuda()
        if status:
            self.say("Target application returned an error")
        if checks_leaks:
            self.summarise_leaks()
        if self.tool == "racecheck":
            self.summarise_races()
        else:
            self.summarise_errors()
        return abs(status)

    def finish_without_cuda(self):
        message = "Target application terminated before first instrumented API call"
        if self.flags.get("--require-cuda-init") == "no":
            self.say(message)
            return 0
        self.say(f"Error: {message}")
        return 255

    def summarise_leaks(self):
        leaks = [header for header in self.headers if header.startswith("Leaked ")]
        size = sum(int(header.split()[1].replace(",", "")) for header in leaks)
        self.say(f"LEAK SUMMARY: {size} bytes leaked in {len(leaks)} allocations")

    def summarise_races(self):
        """A launch counts as a hazard that was displayed, but as neither error nor warning."""
        total = len(self.headers)
        launches = sum(header.startswith("Launch #") for header in self.headers)
        warnings = sum(header.startswith("Warning:") for header in self.headers)
        displayed = counted(min(total, self.print_limit or total), "hazard")
        levels = f"{counted(total - launches - warnings, 'error')}, {counted(warnings, 'warning')}"
        self.say(f"RACECHECK SUMMARY: {displayed} displayed ({levels})")

    def summarise_errors(self):
        total = len(self.headers)
        self.say(f"ERROR SUMMARY: {counted(total, 'error')}")
        if 0 < self.print_limit < total:
            self.say(
                f"ERROR SUMMARY: {total - self.print_limit} errors were not printed."
                " Use --print-limit option to adjust the number of printed errors"
            )


def main(arguments):
    if arguments == ["--help"]:
        newest = os.path.exists(os.path.join(os.environ.get("STANDIN_STATE", ""), "2026.4"))
        print(read(HERE, "..", "data", "help-2026.4.txt") if newest else read(DEMO, "help.log"))
        return 0
    split = next(index for index, each in enumerate(arguments) if not each.startswith("--"))
    flags = dict(each.partition("=")[::2] for each in arguments[:split])
    command = arguments[split:]
    session = Session({"--prefix": PREFIX, **flags})
    if not take_gpu():
        session.report(records("memcheck.api_error")[0].replace(OUT_OF_MEMORY, UNAVAILABLE))
        return 1
    if command[-1].startswith("--gtest_filter=Demo."):  # The canary needs a real driver.
        with open(os.path.join(os.environ["STANDIN_STATE"], "canaries"), "a") as started_by:
            print(os.getppid(), file=started_by)
        test = "Demo.Fills" if session.blind else command[-1].partition("=")[2]
        session.write(read(DEMO, f"{session.tool}.{test}.log"))
        return 0
    session.say("COMPUTE-SANITIZER")
    source, sink = os.pipe()
    env = {**os.environ, "STANDIN_FD": str(sink)}
    os.set_inheritable(sink, True)
    streams = [(os.POSIX_SPAWN_DUP2, sink, stream) for stream in (1, 2)]
    program = os.posix_spawnp(command[0], command, env, file_actions=streams, setsigdef=IGNORED)
    os.close(sink)
    with open(source, "rb") as output:
        for line in output:
            if b"##cudasan## fork server: ended" in line:
                session.end_forked_process()
            before, cued, cue = line.partition(b"@cuda")
            sys.stdout.buffer.write(before)
            sys.stdout.buffer.flush()
            if cued:
                session.cue(*cue.decode().strip().split(maxsplit=1))
    return session.finish(os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
