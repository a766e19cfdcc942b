"""Takes over from vLLM: the arguments of `vllm serve` become a spec."""
