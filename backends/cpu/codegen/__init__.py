"""A group as a vectorised, threaded loop.

- `plan.py` splits a group into a form, which decides the code, and words that are passed at launch.
- `schedule.py` says which sweep along a row computes each of a form's nodes.
- `loops.py` writes the loops as LLVM IR, through `ir.py`. `memory.py`, `ops.py` and `maths.py`
  write their bodies.
- `jit.py` compiles that text, and `launch.py` runs the result.
"""
