"""Runs many random dataflow programs against plain JAX, and counts the passes that they reach.

    python -m tests.hunt 0 5000
    python -m tests.hunt 0 1000 --mesh
    python -m tests.hunt 0 2000 --varying

A child process runs them, so a program that makes XLA abort or hang is reported like any other.
An empty ANFGRAD_VERIFY turns the verifier off, which saves a fifth of the time.
"""

import argparse
import faulthandler
import gc
import json
import os
import subprocess
import sys
import time
import traceback
from collections import Counter

# JAX's caches keep every executable, so each child runs only this many.
_PROGRAMS_IN_A_CHILD = 150
_PATIENCE_SECONDS = 300
_PREFIX = "outcome: "


def run_here(seeds, on_mesh, often, varying):
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA warns of each slow resharding.
    import tests.conftest  # noqa: F401  Its settings must come before JAX starts.
    from tests.support import dataflow_programs, varying_programs

    def check(seed):
        if varying:
            return varying_programs.check(varying_programs.random_program(seed))
        return dataflow_programs.check(dataflow_programs.random_program(seed, on_mesh, often))

    for seed in seeds:
        faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True)
        try:
            outcome = {"passes": sorted(check(seed))}
        except Exception as error:
            outcome = {"failure": "".join(traceback.format_exception_only(error)).strip()}
        gc.freeze()  # What JAX has cached would make each full collection slower.
        print(_PREFIX + json.dumps(outcome), flush=True)


def outcomes(first, stop, on_mesh, often, varying):
    """Each seed, with the passes that it reached or with its failure."""
    while first < stop:
        last = min(stop, first + _PROGRAMS_IN_A_CHILD)
        command = [sys.executable, "-m", "tests.hunt", str(first), str(last), "--here"]
        command += ["--often", often] if often else []
        command += ["--mesh"] * on_mesh + ["--varying"] * varying
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            try:
                for line in child.stdout:
                    if line.startswith(_PREFIX):
                        yield first, json.loads(line.removeprefix(_PREFIX))
                        first += 1
            finally:
                if sys.exc_info()[0]:
                    child.kill()
        if first < last:
            yield first, {"failure": f"the process ended with status {child.returncode}"}
            first += 1


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    parser.add_argument("--mesh", action="store_true", help="run on four devices")
    parser.add_argument(
        "--varying", action="store_true", help="run programs whose lengths vary, padded with NaN"
    )
    parser.add_argument(
        "--often",
        metavar="OPERATION",
        help="make half of the operations this one, or with `budget`, give every program one",
    )
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--here", action="store_true", help="use no child process")
    options = parser.parse_args(argv)
    kind = options.mesh, options.often, options.varying
    if options.here:
        return run_here(range(options.first, options.stop), *kind)
    start, count, reached, failed = time.monotonic(), 0, Counter(), []
    for seed, outcome in outcomes(options.first, options.stop, *kind):
        count += 1
        reached.update(outcome.get("passes", ()))
        if "failure" in outcome:
            failed.append(seed)
            print(f"seed {seed}: {outcome['failure']}", flush=True)
        if time.monotonic() - start > options.seconds:
            break
    seconds = (time.monotonic() - start) / max(count, 1)
    print(f"{count} programs, {seconds:.2f} s each. {len(failed)} failed: {failed}")
    for name, number in sorted(reached.items()):
        print(f"{number:6} reached {name}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
