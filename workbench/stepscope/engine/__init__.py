"""The generation loop: a scheduler in plain Python, and a runner that drives the device."""
