"""Interrupt a run again and again, and compare its end with an unbroken run's.

python -m benchmarks.soak --interruptions 300
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from tests.support.soak import soak


def main() -> None:
    """Run the soak, list what was done to the run, and fail if it ended on other bits."""
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to fit.")
    parser.add_argument("--interruptions", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--remote", action="store_true", help="keep the run in moto's S3 server")
    options, fit_flags = parser.parse_known_args()
    server = None
    if options.remote:
        from tests.support.s3 import S3Server

        server = S3Server()
        os.environ.update(server.environment)
        server.connect()
    with tempfile.TemporaryDirectory() as folder:
        interruptions, mishaps, different = soak(
            Path(folder), options.interruptions, options.seed, fit_flags, server
        )
    for (name, aim), count in sorted(interruptions.items()):
        print(f"{count:>4} {name:<12} aimed at: {aim}")
    for name, count in sorted(mishaps.items()):
        print(f"{count:>4} launches with: {name}")
    verdict = f"DIFFERENT: {', '.join(different)}" if different else "the same bits as unbroken"
    print(f"{interruptions.total():>4} interruptions; {verdict}")
    sys.exit(bool(different))


if __name__ == "__main__":
    main()
