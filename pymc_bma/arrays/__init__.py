"""Array formulas of fixed shape, evaluated by NumPy for many points at once.

Nothing is compiled, so a new model is ready in milliseconds, and every step runs in NumPy's
vectorised kernels. No PyMC and no PyTensor here: `lowering` translates their graphs.
"""
