"""The sublayers of a decoder layer: attention, MLP, MoE, and the recurrent ones.

`specs` describes each kind without torch. The other modules hold their forward passes.
"""
