"""The HTTP side, in a process of its own: it must not take the interpreter from the loop."""
