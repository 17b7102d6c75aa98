"""What NVIDIA's release notes say of each release of compute-sanitizer."""

from cudasan_batch.workers.model.gpu import Gpu

#: It dropped Maxwell, Pascal and Volta.
_TURING_AND_LATER, _TURING = (2025, 3), (7, 5)
#: The first release for a compute capability and those above it: Blackwell; Ada and Hopper.
_FIRST_RELEASES = {(10, 0): (2024, 4), (8, 9): (2022, 3)}
_SOUND_STREAM_ORDER = (2025, 4, 1)


def _release(version: str) -> tuple[int, ...]:
    """Empty if the version is unknown."""
    return tuple(int(part) for part in version.split(".") if part.isdecimal())


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def why_unsupported(version: str, gpu: Gpu) -> str | None:
    """Where the notes do not tell, the canary does."""
    if not (gpu.capability and (release := _release(version))):
        return None
    refusal = (
        f"compute-sanitizer {version} does not support the {gpu.name}"
        f" (compute capability {_dotted(gpu.capability)})"
    )
    if release >= _TURING_AND_LATER and gpu.capability < _TURING:
        return f"{refusal}: name one from CUDA 12 with --sanitizer"
    for capability, first in _FIRST_RELEASES.items():
        if gpu.capability >= capability and release < first:
            return f"{refusal}: it needs {_dotted(first)} or later"
    return None


def remarks(version: str) -> list[str]:
    if not (release := _release(version)):
        return []
    said = []
    if release >= _TURING_AND_LATER:
        said.append(f"for GPUs of compute capability {_dotted(_TURING)} (Turing) and later")
    if release < _SOUND_STREAM_ORDER:
        said.append(f"{_dotted(_SOUND_STREAM_ORDER)} fixes a false report of stream-ordered races")
    return said
