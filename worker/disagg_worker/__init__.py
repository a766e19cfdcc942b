"""The executor that prefill and decode pods run."""
