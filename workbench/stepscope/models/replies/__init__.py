"""Reasoning and tool calls in a chat's reply: their formats, their parser and their grammar."""
