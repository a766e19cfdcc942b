"""The processes behind `disagg trtllm-serve`.

TensorRT-LLM's servers start with no role, and each has one HTTP port. So a small front holds that
port, and starts a real worker in the role that the orchestrator claims it for. The orchestrator is
a router that finds its workers by making those claims.
"""
