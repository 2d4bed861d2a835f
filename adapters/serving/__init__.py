"""What the engine runs per event: windows, the compiled forward pass and live scores. No torch."""
