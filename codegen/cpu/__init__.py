"""The CPU scheduler: rows, rings and threads."""
