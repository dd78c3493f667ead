"""A run's metrics, and the scores that its validations have given."""
