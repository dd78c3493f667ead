"""Writing checkpoints: which are kept, what they say of their model, and atomic saving."""
