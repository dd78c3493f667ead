"""Runs and text in any storage that fsspec knows, like S3."""

from steadygpt.seams.addon import Addon
from steadygpt.seams.storage import OpensStorage, Storage


class Buckets(Addon, OpensStorage):
    def storage(self) -> Storage:
        from steadygpt.addons.buckets.storage import FsspecStorage

        return FsspecStorage()


ADDON = Buckets()
