"""`patch`, which sends calls of torch's own functions to softfuse.

`requests` reads a call's arguments, `rules` decides who serves it, and `mode` intercepts and runs it.
"""
