"""Families with recurrent layers, alone or between layers of attention."""
