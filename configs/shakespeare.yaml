# The best loss that we reach on Tiny Shakespeare in a minute or two on two CPU cores.
# It suits any megabyte of prose: add --data.path my.txt.
seed_everything: 123

data:
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt#sha256=86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
  tokenizer: bpe
  bpe_vocab_size: 8192
  bpe_dropout: 0.1
  context_length: 128
  batch_size: 16

model:
  architecture: modern
  n_layers: 3
  n_heads: 2
  n_kv_heads: 1
  emb_dim: 128
  qk_norm: true
  zero_init_outputs: true

  optimizer: muon
  muon_momentum: 0.95
  muon_momentum_warmup: 0.3
  peak_lr: 0.02
  min_lr: 0.002 # the average does the rest of the decay's work
  embedding_lr: 0.05
  head_lr: 0.006
  betas: [0.8, 0.95]
  weight_decay: 0.15
  sampled_softmax: 0.2
  warmup: 0.03
  schedule: wsd
  cooldown_fraction: 0.8

averaging:
  last: 0.2

trainer:
  max_steps: 710
  gradient_clip_val: 1.0
  val_check_interval: 355

checkpoint:
  save_top_k: 1

early_stopping:
  patience: null

# What `review` would challenge, and why it stays.
plan:
  tokenizer: BPE dropout and shared gradients teach the rare tokens, and the softmax is sampled.
  tokens_per_parameter: A megabyte of text fits only a tiny model. At equal time, this size did best.
  validation: nanoGPT's split has no test part, and the comparison needs the same split.
  from_scratch: It is compared with nanoGPT, which trains from scratch.
