"""One thin function for each subcommand."""
