# Tune a small chat model with LoRA, on a laptop. It fetches SmolLM2 once (270 MB).
#   steadygpt fit --config configs/finetune_chat.yaml --data.path my_chats.jsonl
#   steadygpt chat lightning_logs/version_0
seed_everything: 123

data:
  path: configs/texts/ferry_chats.jsonl
  chats: true
  batch_size: 4 # chats. The context is fitted to the longest one

model:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct # with its tokenizer and chat template
  lora_rank: 8
  peak_lr: 1.0e-3 # without LoRA, take a tenth of both rates
  min_lr: 1.0e-4
  warmup: 0.1
  weight_decay: 0.0

trainer:
  max_epochs: 3 # a new habit takes about 30 steps, so raise this for a few chats
  gradient_clip_val: 1.0
  log_every_n_steps: 1

checkpoint:
  save_top_k: 1

sample:
  prompt: What is a river?
  max_new_tokens: 40

# What `review` would challenge, and why it stays.
plan:
  validation: A tenth of a few chats is all that can be spared, so the loss is only a rough guide.
  dedup: The chats were written one by one, and none repeats another.
