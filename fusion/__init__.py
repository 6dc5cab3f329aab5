"""Graph rewrites, the fuser and the memory plan."""
