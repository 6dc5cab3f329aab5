"""Components, one module for each family."""
