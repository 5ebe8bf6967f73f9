"""A group as a vectorised, threaded loop.

`plan.py` splits a group into a form, which decides the code, and numbers that are passed at launch.
`loops.py` writes a form's loops as LLVM IR, with `ops.py` and `maths.py` for its nodes and `ir.py`
for the text. `jit.py` compiles that.
"""
