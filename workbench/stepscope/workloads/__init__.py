"""Where requests come from: files, traces and generators."""
