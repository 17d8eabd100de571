"""Medusa: small heads on the last hidden state guess the tokens after the next."""
