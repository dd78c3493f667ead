"""The local path of a run or a file that the user names, by a path or by a URL."""

from steadygpt.addons.buckets.mirror import fetched, pulled

__all__ = ["fetched", "pulled"]
