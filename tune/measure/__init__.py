"""Building, verifying and timing candidates in worker processes, and verifying whole modules."""
