"""Gives layers that are scanned over stacked weights the plans that looped layers get.

`unroll` makes each trip a call of one cell, before planning. `rows` then runs the optimizer on each
layer's row of the stacks, and `in_place` has each call read and write its own rows.
"""
