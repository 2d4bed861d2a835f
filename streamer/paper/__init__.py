"""The paper's experiments (its section 4) on FI-2010, with the training code that the daemon uses."""
