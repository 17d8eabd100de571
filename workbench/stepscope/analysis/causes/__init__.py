"""Why a step was slow."""
