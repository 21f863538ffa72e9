"""Triton's kernels, run in its interpreter. For `kernel[grid](x, y)`:

install.py    takes the call away from Triton's compiler, once the program has imported Triton
launches.py   reports it as one launch on the current stream, or notes it for a graph's replays
language.py   runs the kernel's Python once for each point of the grid, on NumPy arrays
memory.py     sees each load and store on its way, and so knows the bytes that were touched
"""
