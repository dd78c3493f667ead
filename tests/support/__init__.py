"""Tools for the tests, which the benchmarks use too. None of them needs pytest."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
