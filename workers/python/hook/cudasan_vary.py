"""Lets the tests' interpreter import the pytest plugins in `workers/vary`, as a package's parts."""

import os

_WORKERS = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))

__path__ = [os.path.join(_WORKERS, "vary")]
