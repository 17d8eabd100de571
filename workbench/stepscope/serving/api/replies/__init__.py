"""Responses in OpenAI's formats, whole or as server-sent events."""
