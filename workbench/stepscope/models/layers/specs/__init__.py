"""A spec for each kind of sublayer: its sizes, its cache, and its tensors' names in a checkpoint.

No torch: the page predicts memory from the very lists by which a worker loads.
"""
