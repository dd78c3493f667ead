"""Tokenizers, files of tokens, and the order of the windows that are cut from them."""
