# The reference recipe of Sebastian Raschka's "Build a Large Language Model (From Scratch)",
# appendix D: GPT-2 small on Edith Wharton's "The Verdict". The model is far too large for 20 kB of
# text and soon learns it by heart, which is why the best checkpoint is not the last.
# It needs the network once, for the text and the tokenizer, and 6 GB of disk for checkpoints.
seed_everything: 123

data:
  path: https://raw.githubusercontent.com/rasbt/LLMs-from-scratch/main/ch02/01_main-chapter-code/the-verdict.txt#sha256=b41e41a68f0398a3154ae69e2e4c0e2694e17fe0d66730536837f1b01935b31f
  tokenizer: openai-community/gpt2
  val_fraction: 0.1
  context_length: 256
  stride: 256
  shift_windows: false # the book cuts the text at the same places in each epoch
  batch_size: 2 # 18 windows, so 9 steps an epoch

model:
  architecture: gpt2
  n_layers: 12
  n_heads: 12
  emb_dim: 768
  dropout: 0.1
  qkv_bias: false
  tie_weights: false
  initialization: torch # each layer's default, not GPT-2's

  optimizer: adamw
  betas: [0.9, 0.999]
  weight_decay: 0.1
  decay_all: true # norms and biases too
  initial_lr: 1.0e-5
  peak_lr: 1.0e-3
  min_lr: 1.0e-5
  warmup: 0.2 # 27 of the 135 steps
  schedule: cosine
  clip_after_warmup: true
  compile: false

trainer:
  max_epochs: 15
  gradient_clip_val: 1.0
  precision: 32-true
  val_check_interval: 5
  log_every_n_steps: 1

checkpoint:
  save_top_k: 1 # each file is 1.9 GB

early_stopping:
  patience: null # the reference runs to the end

sample:
  prompt: Every effort moves you
  max_new_tokens: 20
  temperature: 0

# What `review` would challenge, and why it stays.
plan:
  tokenizer: The reference uses GPT-2's vocabulary, though the story needs little of it.
  tokens_per_parameter: The reference shows a model that learns a story by heart.
  validation: The reference holds out a tenth of the story, and no test part.
  from_scratch: It repeats the reference, which trains from scratch.
