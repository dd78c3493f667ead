"""The device and the precision of a run, and the fast paths that it may take there."""
