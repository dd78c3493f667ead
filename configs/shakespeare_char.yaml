# The soonest way to nanoGPT's CPU quick-start loss with its own tokens: one for each character.
# It suits any megabyte of prose: add --data.path my.txt. shakespeare_fast.yaml is sooner still.
seed_everything: 123

data:
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt#sha256=86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
  tokenizer: char
  context_length: 32
  batch_size: 32

model:
  architecture: modern
  n_layers: 2
  n_heads: 2
  n_kv_heads: 1
  emb_dim: 64
  mlp_dim: 128
  qk_norm: true
  zero_init_outputs: true

  optimizer: muon
  peak_lr: 0.03
  min_lr: 1.0e-4
  embedding_lr: 0.07
  head_lr: 0.012
  weight_decay: 0.0
  warmup: 0.03
  schedule: wsd
  cooldown_fraction: 0.7

trainer:
  max_steps: 350
  gradient_clip_val: 1.0
  val_check_interval: 350

early_stopping:
  patience: null

sample:
  max_new_tokens: 60

# What `review` would challenge, and why it stays.
plan:
  tokens_per_parameter: It stops at a set loss as soon as it can, long before the text is used up.
  validation: One validation of the whole last tenth is the result, so nothing is chosen by it.
  from_scratch: It is compared with nanoGPT, which trains from scratch.
