"""The sublayers of a decoder layer: attention, MLP, MoE, Mamba and RG-LRU.

`specs` describes each kind without torch. The other modules hold their forward passes.
"""
