# Two roles with their own sizes, and options that both inherit.
hostname: localhost
port: 8000
model: acme/Chat-8B
backend: pytorch
free_gpu_memory_fraction: 0.5
cuda_graph_config: null
conditional_disagg_config:
  max_local_prefill_length: 48
otlp_config:
  otlp_traces_endpoint: http://collector:4318/v1/traces
context_servers:
  num_instances: 2
  tensor_parallel_size: 2
  pipeline_parallel_size: 2
  disable_overlap_scheduler: True
  max_num_tokens: 4096
  scheduler_config:
    context_chunking_policy: EQUAL_PROGRESS
  kv_cache_config:
    free_gpu_memory_fraction: 0.3
  cache_transceiver_config:
    backend: MPI
  router:
    type: kv_cache_aware
  urls:
    - localhost:8001
    - localhost:8002
generation_servers:
  num_instances: 1
  max_batch_size: 32
  scheduler_config:
    capacity_scheduler_policy: GUARANTEED_NO_EVICT
  cache_transceiver_config:
    backend: UCX
  urls:
    - localhost:8003
