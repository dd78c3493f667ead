# Our best recipe at GPT-2 small's size, on the text and tokens of gpt2_124m.yaml, for a GPU. It
# exports to transformers and llama.cpp as a Qwen3. It has not been run in full: the rates follow
# nanochat's at this depth, and the rest is what wins in shakespeare.yaml.
#   hf download HuggingFaceFW/fineweb-edu --repo-type dataset --include "sample/10BT/00[0-3]_*" --local-dir data/fineweb-edu
#   steadygpt prepare --config configs/modern_124m.yaml      (it needs the parquet extra)
#   steadygpt fit --config configs/modern_124m.yaml
seed_everything: 123

data:
  path: data/fineweb-edu # or any corpus of about 3 billion tokens
  tokenizer: openai-community/gpt2
  val_fraction: 0.002 # about 6 million tokens
  test_fraction: 0.002
  context_length: 1024
  global_batch_size: 512 # half a million tokens. For a run of minutes, 64 learns more
  batch_size: 32 # for 40 GB or more; on a smaller card lower it, which trains the same

model:
  architecture: modern
  n_layers: 12
  n_heads: 6 # of 128 numbers each, which fill the tensor cores better than 64
  emb_dim: 768
  qk_norm: true
  tie_weights: false # 124M parameters do the computing. The embedding's 39M are only looked up
  zero_init_outputs: true

  optimizer: muon
  muon_neuron_norm: true
  muon_split_qkv: true
  muon_momentum: 0.95
  muon_momentum_warmup: 0.1
  peak_lr: 0.02
  min_lr: 0.002 # the average does the rest of the decay's work
  embedding_lr: 0.05
  head_lr: 0.006
  betas: [0.8, 0.95]
  weight_decay: 0.025 # no text is seen twice, and more would wear away the rare tokens' embeddings
  warmup: 0.01
  schedule: wsd
  cooldown_fraction: 0.65

averaging:
  last: 0.1

trainer:
  max_steps: 5000 # 21 tokens for each parameter: the best loss for the compute
  gradient_clip_val: 1.0
  val_check_interval: 250
  log_every_n_steps: 10

checkpoint:
  save_top_k: 2 # each file is 1.6 GB, and 2.3 GB once it holds the average
  every_n_seconds: 900

early_stopping:
  patience: null # the loss stays level before the decay

# What `review` goes by where the card and the corpus are not at hand.
plan:
  gpu: H100
  utilization: 0.4 # a target, not a measurement
  unique_tokens: 2.8B # four of the fourteen files of a 10B sample
  dedup: FineWeb-Edu's makers removed near-duplicates within each crawl, and filtered for quality.
  from_scratch: It is a baseline for pretraining. For a useful model, start from finetune_gpt2.yaml.
