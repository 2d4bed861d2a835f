"""The forecast as a C library, generated from the Python source that the daemon runs."""
