"""Speculative decoding: what a drafter must offer, and the verifier that all of them share."""
