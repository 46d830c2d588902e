"""Random well-typed kernels, and the comparison of the interpreter with each device and with the constant folder.

Every program ends, has no races, and has one right answer. What it computes is mixed into a `Trace`:

- `exact` holds what every target must give bit for bit. Any float may be stored, cast, selected and given to `min`,
  `max`, `is_nan` and `is_inf`. Arithmetic is on small numbers, so fusing or reassociating it changes nothing.
- `ieee` holds correctly rounded arithmetic on any floats, with no product under a sum. WGSL does not promise it.
- `approximate` holds a math function's result, which is compared within a tolerance.

The last two never feed anything else. A NaN counts as one value, whatever its sign and payload.

To add a construct, write a method and give it a row in the table of `expressions` or `statements`. To add a kind of
kernel argument, such as a view, give it a row in `batch._memory`.

Block kernels have a generator of their own, in `blocks`.
"""
