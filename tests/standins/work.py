"""A piece of work for the tests of planning, which run nothing."""

from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.workers.model import test as model
from cudasan_batch.workers.sanitizer.checks import Checks


def work_of(names, **options):
    program = model.Program("gtest", ("unit",), "/")
    tests = {name: model.Test(name) for name in names}
    return Work(model.Group("unit", program, ()), program, Checks("memcheck"), tests, **options)
