"""What a run shows and records: the terminal, TensorBoard, `run.json` and `timing.json`."""
