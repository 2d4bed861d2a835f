"""The experiments of the paper's section 4, run with the training code that the daemon uses."""
