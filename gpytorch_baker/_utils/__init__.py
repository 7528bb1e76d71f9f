"""Private helpers, one job to a file."""
