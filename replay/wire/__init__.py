"""Books and trades as messages: JSON events and Arrow batches, read by `decoder.Decoder`."""
