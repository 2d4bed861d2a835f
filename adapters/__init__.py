"""Learning on arrays: inputs, labels, networks, low-rank adapters, training, the gate and scores."""
