"""An LLM inference workbench that records and explains every step."""
