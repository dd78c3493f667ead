"""Reviewing a training plan. `checks.py` lists the checks, and each is one function."""
