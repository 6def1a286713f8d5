"""Where metrics go: the terminal, and trackers."""
