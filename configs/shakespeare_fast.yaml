# The soonest way to nanoGPT's CPU quick-start loss on Tiny Shakespeare (2.712 bits per byte).
# It suits any megabyte of prose: add --data.path my.txt. Start-up takes longer than training.
seed_everything: 123

data:
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt#sha256=86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
  tokenizer: bpe
  bpe_vocab_size: 2048
  max_train_bytes: 150000 # about what the run reads. Set it to null for a longer one
  context_length: 16 # so short a run learns nothing that lies further back
  batch_size: 64

model:
  architecture: modern
  n_layers: 1
  n_heads: 2
  emb_dim: 32
  qk_norm: true
  zero_init_outputs: true

  optimizer: muon
  peak_lr: 0.04
  min_lr: 1.0e-4
  embedding_lr: 0.06
  head_lr: 0.06
  sampled_softmax: 0.2
  betas: [0.7, 0.95]
  muon_momentum: 0.8
  weight_decay: 0.0
  warmup: 0
  schedule: wsd
  cooldown_fraction: 0.6

trainer:
  max_steps: 54
  gradient_clip_val: 1.0
  val_check_interval: 54

early_stopping:
  patience: null

sample:
  max_new_tokens: 30

# What `review` would challenge, and why it stays.
plan:
  tokenizer: In so short a run, most of what can be learned lies in the embeddings.
  tokens_per_parameter: It stops at a set loss as soon as it can, long before the text is used up.
  schedule: A run of 54 steps has none to spare for a warmup.
  validation: One validation of the whole last tenth is the result, so nothing is chosen by it.
  from_scratch: It is compared with nanoGPT, which trains from scratch.
