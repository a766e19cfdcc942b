"""The GPU back end: cuBLAS multiplies by plain weights, and Triton kernels do the rest.

`kernels.py` checks each operation's arguments, and the other files have the kernels and their
launches. None waits for the device. With TRITON_INTERPRET=1 they run, slowly, on the CPU.
"""
