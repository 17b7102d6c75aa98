"""Goes on a suite's PYTHONPATH, so it holds only what runs in the suite's interpreter."""

import os

PLUGIN_DIRECTORY = os.path.dirname(__file__)
