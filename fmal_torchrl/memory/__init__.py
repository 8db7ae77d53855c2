"""What is kept of a finished task."""
