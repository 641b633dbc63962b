"""One file a method. `method` has the interfaces, and `registry` the list."""
