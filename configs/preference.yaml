# Teach a chat model which of two answers you prefer, with DPO and LoRA. It fetches SmolLM2 (270 MB).
#   steadygpt fit --config configs/preference.yaml --data.path my_pairs.jsonl
#   steadygpt chat lightning_logs/version_0
seed_everything: 123

data:
  path: configs/texts/ferry_pairs.jsonl # rows of prompt, chosen and rejected
  chats: true
  batch_size: 2

model:
  class_path: steadygpt.PreferenceModule
  beta: 0.1
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct # or a run that you have tuned on chats
  dropout: 0.0 # which would blur the comparison with the reference
  lora_rank: 8
  peak_lr: 3.0e-4 # without LoRA, take a tenth of both rates
  min_lr: 3.0e-5
  warmup: 0.1
  weight_decay: 0.0

trainer:
  max_epochs: 1
  val_check_interval: 0.5
  log_every_n_steps: 1

checkpoint:
  save_top_k: 1

sample:
  prompt: What is a river?
  max_new_tokens: 40

# What `review` would challenge, and why it stays.
plan:
  validation: A tenth of a few pairs is all that can be spared, so the loss is only a rough guide.
  dedup: The pairs were written one by one, and none repeats another.
