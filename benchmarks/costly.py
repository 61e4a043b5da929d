"""Costly likelihoods, side by side with nutpie and bridge sampling.

    python -m benchmarks.costly                       # every case, by pymc_bma alone
    python -m benchmarks.costly garch regimes --peers # a minute or more for each peer

Each fit runs in a fresh process with an empty compilation cache. The time runs from the call to the
result, so it counts compiling but not importing or building the model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import pymc_bma as bma
from benchmarks.peers import nutpie_bridge
from tests.cases.dynamic import DYNAMIC

PEER = "nutpie + bridge"
HAVE_GRADIENTS = ("regimes", "garch", "epidemic_pymc", "marginal_gp")


def measure(name, method, seed, cores):
    case = DYNAMIC[name]()
    wall, cpu = time.perf_counter(), time.process_time()
    if method == PEER:
        value, note = nutpie_bridge(case.model, seed), ""
    else:
        options = {"cores": cores, "random_seed": seed, "progressbar": False}
        evidence = bma.sample_evidence(case.model, **case.options, **options)
        value, note = evidence.log_evidence, f"mcse {evidence.mcse:.3f}"
        note += "" if evidence.reliable else ", unreliable"
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return {"wall": wall, "cpu": cpu, "error": value - case.truth(), "note": note}


def in_a_fresh_process(name, method, options):
    command = [sys.executable, "-m", "benchmarks.costly", name, "--only", method]
    command += ["--seed", str(options.seed), *(["--cores", options.cores] if options.cores else [])]
    with tempfile.TemporaryDirectory() as cache:
        caches = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
        try:
            output = subprocess.check_output(
                command, env=os.environ | caches, timeout=options.limit
            )
        except subprocess.TimeoutExpired:
            return f"over {options.limit:.0f} | | |"
    found = json.loads(output.splitlines()[-1])
    return "{wall:.1f} | {cpu:.1f} | {error:+.3f} | {note}".format(**found)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(DYNAMIC))
    parser.add_argument("--peers", action="store_true", help="also time the peer")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cores", help="for pymc_bma; all by default")
    parser.add_argument("--limit", type=float, default=600, help="seconds for one process")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        cores = options.cores and int(options.cores)
        print(json.dumps(measure(options.cases[0], options.only, options.seed, cores)))
        return
    print("| case | method | seconds | CPU seconds | error in nats | |\n|---|---|---|---|---|---|")
    for name in options.cases or DYNAMIC:
        has_peer = options.peers and name in HAVE_GRADIENTS
        for method in ("pymc_bma", PEER)[: 1 + has_peer]:
            print(
                f"| {name} | {method} | {in_a_fresh_process(name, method, options)} |", flush=True
            )


if __name__ == "__main__":
    main()
