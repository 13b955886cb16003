"""Python's control flow on traced values, staged as `lax.cond` and `lax.while_loop`.

`conversion.convert` is the entry. `reach` finds the user's functions, and `recompile` converts each
once: `definitions` finds its syntax tree, and `rewrite` turns that into calls of `runtime`. There a
concrete condition runs as Python, and a traced one goes to `branches` or `loops`, which trace
`paths`, join the variables' `forms`, and refuse any `mutation`. docs/control-flow.md has the rules
as users meet them.
"""
