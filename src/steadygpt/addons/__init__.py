"""Each folder here is one feature, and deleting it removes that feature. See docs/extending.md."""
