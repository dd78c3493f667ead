"""Dividing the documents between training, validation and test, with none on two sides."""
