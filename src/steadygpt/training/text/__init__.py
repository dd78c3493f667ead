"""The text behind `TextDataModule`, as torch datasets."""
