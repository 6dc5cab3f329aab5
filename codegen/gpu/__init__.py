"""The GPU scheduler: tiles and work-groups."""
