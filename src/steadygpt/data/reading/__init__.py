"""From what the user named to clean documents: sources, decoding, tables and records."""
