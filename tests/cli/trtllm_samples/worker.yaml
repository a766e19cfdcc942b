# A mixture of experts on two hosts, with MTP.
tensor_parallel_size: 8
moe_tensor_parallel_size: 2
gpus_per_node: 4
enable_attention_dp: true
max_batch_size: 16
max_num_tokens: 32
max_seq_len: 4096
cuda_graph_config:
  enable_padding: true
  batch_sizes: [1, 4, 16, 64]
kv_cache_config:
  dtype: fp8
  tokens_per_block: 64
  enable_block_reuse: false
speculative_config:
  decoding_type: MTP
  num_nextn_predict_layers: 2
  use_relaxed_acceptance_for_thinking: true
  relaxed_delta: 0.4
moe_config:
  backend: WIDEEP
