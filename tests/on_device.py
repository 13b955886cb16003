"""Runs the numerical tests on the default device, and writes each outcome to JSON as it comes.

These are the tests that compare numbers with an oracle, and ask nothing of a CPU in particular.
"""

import argparse
import faulthandler
import json
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.command import machine, output_file, positive
from benchmarks.measure import in_fresh_process

# The most telling come first, in case time runs out.
FILES = [
    "tests/system/test_training.py",
    "tests/passes/attention/test_kernel.py",
    "tests/backend_xla/test_offloading.py",
    "tests/passes/outline/test_random_repeats.py",
    "tests/passes/test_softmax.py",
    "tests/passes/masking/test_attention.py",
    "tests/system/test_mixed_programs.py",
    "tests/system/test_random_programs.py",
    "tests/ad/test_rules.py",
]
GRACE_SECONDS = 60  # For the tests under way at the deadline.
MOST_WORKERS = 6  # Each holds a context on the device.


class Recorder:
    """A pytest plugin. Past its deadline, it stops the run once the tests under way have ended."""

    def __init__(self, file, deadline, device):
        self.file, self.deadline = file, deadline
        self.content = {"machine": device, "finished": False, "tests": {}}

    def pytest_sessionstart(self, session):
        self.session = session
        self.write()

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            entry = {"outcome": report.outcome, "seconds": report.duration}
            error = {"error": report.longreprtext[-2000:]} if report.failed else {}
            self.content["tests"][report.nodeid] = entry | error
            self.write()
        if time.monotonic() > self.deadline:
            runner = self.session.config.pluginmanager.getplugin("dsession") or self.session
            runner.shouldstop = "out of time"

    def pytest_sessionfinish(self, exitstatus):
        self.content["finished"] = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        self.write()

    def write(self):
        self.file.write_text(json.dumps(self.content, indent=2) + "\n")


def main():
    parser = argparse.ArgumentParser("python -m tests.on_device", description=__doc__)
    parser.add_argument("tests", nargs="*", default=FILES, help="files or test ids")
    parser.add_argument("--json", type=output_file, required=True, metavar="FILE")
    parser.add_argument("--seconds", type=positive, default=400, help="default: %(default)s")
    parser.add_argument("--workers", type=positive, default=min(os.cpu_count(), MOST_WORKERS))
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    os.environ.setdefault("JAX_PLATFORMS", "")  # Or the tests would choose the CPU.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "false"
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # The tolerances are float32's.
    device = in_fresh_process(machine)
    print(f"Testing on {device['device']}, with JAX {device['jax']}.", flush=True)
    # A worker finishes all that it has been handed, so it is handed one test at a time.
    workers = ["-n", str(options.workers), "--maxschedchunk=1"]
    workers = workers if options.workers > 1 and find_spec("xdist") else []
    # Workers end with this process, and the outcomes so far are on disk.
    faulthandler.dump_traceback_later(options.seconds + GRACE_SECONDS, exit=True)
    recorder = Recorder(Path(options.json), deadline, device)
    sys.exit(pytest.main(["-q", "--tb=short", *workers, *options.tests], [recorder]))


if __name__ == "__main__":
    main()
