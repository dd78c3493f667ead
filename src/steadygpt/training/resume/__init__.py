"""Exact resuming: a step's batches and random draws follow from the seed and the step's number."""
