"""Training as the daemon and the commands need it: which events, which settings, which process."""
