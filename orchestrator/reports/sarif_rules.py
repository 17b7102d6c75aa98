"""What each kind of defect means, as SARIF rules. GitHub requires all three texts."""

from cudasan_batch.workers.model.finding import Kind

_MEANINGS: dict[str, str] = {
    Kind.INVALID_ACCESS: "A kernel read or wrote memory outside any live allocation.",
    Kind.MISALIGNED_ACCESS: "A kernel used an address that is not aligned for the access's size.",
    Kind.HARDWARE_EXCEPTION: "The GPU stopped a kernel, as for a trap or an illegal instruction.",
    Kind.MALLOC_FREE: "Device code freed memory twice, or freed what it had not allocated.",
    Kind.LEAK: "Device memory was still allocated when its CUDA context ended.",
    Kind.STREAM_ORDER: "Stream-ordered memory was used before it was allocated, or after its free.",
    Kind.API_ERROR: "A call to the CUDA API returned an error.",
    Kind.RACE: "Threads accessed the same shared memory, one writing, with no barrier between.",
    Kind.BARRIER: "Threads used a barrier or a warp synchronization in a way that is undefined.",
    Kind.UNINITIALIZED_READ: "Device memory was read before anything had written it.",
    Kind.UNUSED_MEMORY: "A part of an allocation was never written.",
}
_OTHER = "compute-sanitizer printed a record of no known kind."
_HELP = (
    "`cudasan-batch show FINGERPRINT` prints its stacks, its history, the command that repeats it"
    " and the settings that accept it. The alert's message ends with the fingerprint."
)


def rule(kind: str) -> dict[str, object]:
    meaning = _MEANINGS.get(kind, _OTHER)
    return {
        "id": kind,
        "shortDescription": {"text": f"CUDA {kind.replace('-', ' ')}"},
        "fullDescription": {"text": meaning},
        "help": {"text": f"{meaning} {_HELP}", "markdown": f"{meaning}\n\n{_HELP}"},
        "properties": {"tags": ["correctness", "cuda"]},
    }
