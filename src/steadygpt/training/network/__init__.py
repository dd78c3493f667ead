"""Building the module's network, and checking it before the first step."""
