"""The modes of `submit --vary`. The files named `cudasan_*` run in the tests' interpreter."""
