"""Runs and text in any storage that fsspec knows, like S3."""

from steadygpt.seams.addon import Addon
from steadygpt.seams.addon import Command as Command


class Buckets(Addon):
    pass


ADDON = Buckets()
