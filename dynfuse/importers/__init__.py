"""Model files to graphs. Each importer needs its format's own package, so none is imported here."""
