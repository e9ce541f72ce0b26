"""A job that fails, hangs or crashes costs only itself."""

import os
import time

import pytest

from benchmarks.harness.jobs import Job, Pool, Result


def perform(job):
    if job == "hang":
        time.sleep(600)
    if job == "crash":
        os._exit(3)
    if job == "raise":
        raise ValueError("on purpose")
    if job == "import":
        raise ModuleNotFoundError(name="timm")
    return Result("passed", data=os.getpid(), ends_process=job == "spoil")


def work(job):
    start = time.monotonic()
    time.sleep(0.05)
    return Result("passed", data=(os.getpid(), start, time.monotonic()))


@pytest.fixture
def pool(tmp_path, pytestconfig):
    path = os.pathsep.join([str(pytestconfig.rootpath), os.path.dirname(__file__)])
    return lambda processes: Pool(processes, tmp_path / "log", os.environ | {"PYTHONPATH": path})


@pytest.fixture
def run(pool):
    def run(*names, seconds=60, seconds_each=60, processes=1):
        jobs = [Job("test_jobs:perform", name, seconds_each) for name in names]
        results = pool(processes).run(jobs, time.monotonic() + seconds)
        return {job.argument: result for job, result in results}

    return run


def test_a_process_serves_until_a_job_spoils_it(run):
    results = run("first", "spoil", "raise", "crash", "last")
    assert results["first"].data == results["spoil"].data != results["last"].data
    assert results["raise"].detail.endswith("ValueError: on purpose\n")
    assert results["crash"].detail == "its process ended with status 3"
    assert [job for job in results if results[job].status == "failed"] == ["raise", "crash"]


def test_a_job_that_hangs_is_stopped(run):
    results = run("hang", "next", seconds_each=5)
    assert results["hang"].detail == "it was stopped after 5 s"
    assert results["next"].status == "passed"


def test_the_deadline_keeps_finished_jobs_and_ends_the_processes(run):
    results = run("hang", "first", "hang", "never", seconds=5, processes=2)
    assert {job: x.status for job, x in results.items()} == {
        "first": "passed",
        "hang": "out of time",
    }
    with pytest.raises(ProcessLookupError):
        os.kill(results["first"].data, 0)


def test_a_missing_optional_package_is_named(run):
    result = run("import")["import"]
    assert (result.status, result.detail) == ("skipped", "timm is not installed")


def test_second_jobs_run_alone_and_a_crash_costs_one_pair(pool):
    pairs = [
        (Job("test_jobs:perform", name, 60), Job("test_jobs:work", name, 60))
        for name in ("a", "crash", "b", "c", "d")
    ]
    results = {x.argument: y for x, y in pool(3).run_in_waves(pairs, time.monotonic() + 60, 1)}
    assert results.pop("crash").status == "failed"
    processes, starts, ends = zip(*(result.data for result in results.values()), strict=True)
    assert len(set(processes)) == 4
    assert all(end <= start for end, start in zip(ends, starts[1:], strict=False))
