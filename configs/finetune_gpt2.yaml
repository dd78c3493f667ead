# Fine-tune GPT-2 small. On little text this gives a far better model than training from scratch.
# It fetches GPT-2 once (550 MB), and needs about 4 GB of memory and 4.5 GB of disk.
#   steadygpt fit --config configs/finetune_gpt2.yaml --data.path my.txt
seed_everything: 123

data:
  path: configs/texts/the_ferry.txt
  context_length: 256 # the model keeps all of its 1,024 positions
  stride: 128
  batch_size: 2

model:
  init_from: openai-community/gpt2 # with its architecture, tokenizer and dropout
  peak_lr: 1.0e-4 # a tenth of a pretraining rate, so that it keeps what it knows
  min_lr: 1.0e-5
  warmup: 0.1
  weight_decay: 0.01

trainer:
  max_steps: 30 # enough for a story; for a book, use max_steps: -1 and max_epochs: 1
  gradient_clip_val: 1.0
  val_check_interval: 10
  log_every_n_steps: 1

checkpoint:
  save_top_k: 1 # each file is 1.5 GB

early_stopping:
  patience: 1

sample:
  max_new_tokens: 40

# What `review` would challenge, and why it stays.
plan:
  validation: A tenth of a story is all that can be spared, so the loss is only a rough guide.
