"""Measurements of speed, memory and robustness. See docs/benchmarks.md."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STORY = ROOT / "configs" / "texts" / "the_ferry.txt"
