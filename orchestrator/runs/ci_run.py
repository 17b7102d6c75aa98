"""Which run of a CI system this process belongs to."""

import os

#: The user's own variable comes first. Each of the others has one value in all jobs of a workflow
#: or a pipeline, and keeps it when a job is retried.
CI_RUN_VARIABLES = (
    "CUDASAN_CI_RUN",
    "GITHUB_RUN_ID",
    "CI_PIPELINE_ID",  # GitLab
    "BUILDKITE_BUILD_ID",
    "BUILD_TAG",  # Jenkins
)


def current_ci_run() -> str | None:
    """Return the name of the CI run, or None outside CI."""
    return next((os.environ[name] for name in CI_RUN_VARIABLES if os.environ.get(name)), None)
