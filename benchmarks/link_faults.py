"""Cut, freeze and slow each link of a cluster in turn, while clients stream and an order is given.

No answer may be lost or wrong, and afterwards exactly the replicas that were asked for must run.

python -m benchmarks.link_faults [--links LINK ...] [--faults FAULT ...] [--seed 0]
"""

import argparse
import itertools
import random
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

from tests.support.links import FAULTS, LINKS, ORDERS, ProxiedCluster, run_case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=LINKS)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--seed", type=int, default=0)
    args, passed, answers = parser.parse_args(), 0, 0
    cases = list(itertools.product(args.links, args.faults))
    total = len(cases)
    while cases:  # a failure leaves its logs, and the rest get a new cluster
        root = Path(tempfile.mkdtemp(prefix="link-faults-"))
        with ProxiedCluster(root) as cluster:
            cluster.assemble().launch(replicas=2)
            while cases:
                link, fault = cases.pop(0)
                order = random.Random(seed := f"{args.seed} {link} {fault}").choice(ORDERS)
                case = f"{link:19} {fault:12} {order:10}"
                try:
                    clients = run_case(cluster, link, fault, order, seed)
                except (AssertionError, TimeoutError):
                    print(f"{case} FAILED. The logs are in {root}\n{traceback.format_exc()}", flush=True)
                    root = None
                    break
                passed, answers = passed + 1, answers + (count := sum(clients.answers))
                print(f"{case} {count:4} answers, the slowest in {clients.longest:.1f} s", flush=True)
        if root:
            shutil.rmtree(root)
    print(f"{passed} of {total} cases lost none of {answers} answers, and left the replicas asked for.")
    return passed < total


if __name__ == "__main__":
    sys.exit(main())
