"""Ray: connect, place and run trials and sweeps."""
