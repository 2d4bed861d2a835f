"""Learning on arrays: inputs, targets, networks, adapters, the blend, the gate and scores."""
