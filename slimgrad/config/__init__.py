"""The keys of a spec, and how they are read."""
