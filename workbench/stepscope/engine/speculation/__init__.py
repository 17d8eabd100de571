"""Speculative decoding: the drafter interface, and the verifier that all drafters share."""
