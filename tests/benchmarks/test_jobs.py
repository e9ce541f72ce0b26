"""A job that fails, hangs or crashes costs only itself."""

import os
import time

import pytest

from benchmarks.jobs import Result, run_jobs


def perform(job):
    if job == "hang":
        time.sleep(600)
    if job == "crash":
        os._exit(3)
    if job == "raise":
        raise ValueError("on purpose")
    return Result("passed", data=os.getpid(), ends_process=job == "spoil")


@pytest.fixture
def run(tmp_path, pytestconfig):
    def run(*jobs, seconds=60, seconds_each=60, processes=1):
        path = os.pathsep.join([str(pytestconfig.rootpath), os.path.dirname(__file__)])
        return run_jobs(
            "test_jobs:perform",
            jobs,
            deadline=time.monotonic() + seconds,
            seconds_each=seconds_each,
            log=tmp_path / "log",
            environment=os.environ | {"PYTHONPATH": path},
            processes=processes,
        )

    return run


def test_a_process_serves_until_a_job_spoils_it(run):
    results = dict(run("first", "spoil", "raise", "crash", "last"))
    assert results["first"].data == results["spoil"].data != results["last"].data
    assert results["raise"].detail.endswith("ValueError: on purpose\n")
    assert results["crash"].detail == "its process ended with status 3"
    assert [job for job in results if results[job].status == "failed"] == ["raise", "crash"]


def test_a_job_that_hangs_is_stopped(run):
    results = dict(run("hang", "next", seconds_each=5))
    assert results["hang"].detail == "it was stopped after 5 s"
    assert results["next"].status == "passed"


def test_the_deadline_keeps_finished_jobs_and_ends_the_processes(run):
    results = dict(run("hang", "first", "hang", "never", seconds=5, processes=2))
    assert list(results) == ["first"]
    with pytest.raises(ProcessLookupError):
        os.kill(results["first"].data, 0)
