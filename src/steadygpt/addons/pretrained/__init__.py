"""Models and tokenizers of Hugging Face, and the tasks of lm-evaluation-harness."""

from steadygpt.seams.addon import Addon
from steadygpt.seams.addon import Command as Command


class Pretrained(Addon):
    pass


ADDON = Pretrained()
