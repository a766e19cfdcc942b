# The spellings of release 0.20.
pytorch_backend_config:
  enable_overlap_scheduler: false
  use_cuda_graph: true
  cuda_graph_max_batch_size: 8
  kv_cache_dtype: fp8
  print_iter_log: true
cache_transceiver_config:
  max_num_tokens: 512
speculative_config:
  decoding_type: Eagle
  max_draft_len: 4
  pytorch_weights_path: acme/Chat-8B-Eagle3
