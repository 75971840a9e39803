"""One file for each operation, under its name.

Each has `run(step)`, which gives the operation's value for a chunk of tokens. It may have
`prepare(op, tables)`, which puts its tables, once, into the form that `run` reads.
"""
