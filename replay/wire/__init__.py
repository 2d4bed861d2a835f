"""The kinds of message that the decoder reads."""
