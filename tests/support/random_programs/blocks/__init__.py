"""Random block kernels. Each is short, ends, has no races, and has one right answer.

Every float is a whole number, and the generator keeps a bound on each value. It shrinks an operand wherever a sum or a
product could round, so the order of a sum does not matter and results are compared exactly. Only casts round.

A buffer that is written gives each block a part of its own, or takes only atomic additions.
"""
