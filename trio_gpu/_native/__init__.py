"""The compiled core: all that a job does again and again, and nothing that awaits.

Each module is written in Cython, and has its types in the `.pyi` file beside it.
"""
