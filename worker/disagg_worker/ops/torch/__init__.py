"""Every operation in plain torch: its definition, and the oracle for each tuned kernel.

Each computes in float64 and rounds once. Torch's order of summation varies with the batch, but that
rounding hides the difference in all but about one float32 value in 10^8.
"""
