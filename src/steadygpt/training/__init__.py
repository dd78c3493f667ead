"""What makes a run exact and safe. It stands beside the core, and never imports it."""
