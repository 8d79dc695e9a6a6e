model:
  _target_: megatron.bridge.models.gpt_provider.GPTModelProvider
  normalization: RMSNorm
  position_embedding_type: rope
  add_bias_linear: false
  share_embeddings_and_output_weights: false
  num_layers: 2
  hidden_size: 16
  num_attention_heads: 4
  ffn_hidden_size: 24
  num_query_groups: 2
  kv_channels: 4
  vocab_size: 32
  layernorm_epsilon: 1.0e-05
  rotary_base: 10000.0
  init_method_std: 0.02
  layernorm_zero_centered_gamma: false
  seq_length: 32
  activation_func:
    _call_: false
    _target_: torch.nn.functional.silu
  gated_linear_unit: true
  bias_activation_fusion: false
  params_dtype:
    _call_: false
    _target_: torch.bfloat16
  bf16: true
  fp16: false
  hidden_dropout: 0.0
  attention_dropout: 0.0
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
checkpoint:
  save_optim: false
  save_rng: false
  fully_parallel_save: true
