"""Settings, requests, and the rules on what combines with what."""

from stepscope.config.run import RunConfig

__all__ = ["RunConfig"]
