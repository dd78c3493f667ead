# A small GPT that learns a story in about a minute on two CPU cores. It works offline.
#   steadygpt fit --config configs/gpt_small.yaml
#   steadygpt fit --config configs/gpt_small.yaml --data.path my.txt
# Any key can be overridden like that. `fit --help` explains them all.
seed_everything: 123

data:
  path: configs/texts/the_ferry.txt # a file, folder, glob or URL
  val_fraction: 0.1 # the last tenth is held out
  tokenizer: bpe # learned from the training set; or bytes, char, a hub name, a tokenizer.json
  bpe_vocab_size: 512
  context_length: 64
  stride: 32 # sequences overlap by half, so each word is seen at more than one position
  batch_size: 16

model:
  architecture: modern # or gpt2, without qk_norm
  n_layers: 2
  n_heads: 3
  emb_dim: 96
  qk_norm: true
  tie_weights: true
  zero_init_outputs: true
  dropout: 0.15 # one story is little text, and the model sees it many times

  optimizer: adamw
  weight_decay: 0.3
  initial_lr: 1.0e-5
  peak_lr: 3.0e-3
  min_lr: 1.0e-5
  warmup: 0.05 # of the run; a whole number would be steps
  schedule: cosine

trainer:
  max_steps: 900 # or -1, with max_epochs
  gradient_clip_val: 1.0
  val_check_interval: 100
  log_every_n_steps: 10

checkpoint:
  save_top_k: 2 # beside last.ckpt

early_stopping:
  patience: 4 # validations in a row without a new best
