"""The drafters of speculative decoding. `factory.py` picks one, and the engine verifies."""
