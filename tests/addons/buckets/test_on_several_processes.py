"""A run in a bucket, on several real processes."""

import time

import pytest

from steadygpt.addons.buckets import lease, uploads
from tests.distributed.job import Job
from tests.distributed.test_long_runs import strategy_with
from tests.helpers import posix_only

pytestmark = posix_only


def transfer_slowly():
    stock = uploads._Uploader.finish
    lease.take = lambda run, take=lease.take: (time.sleep(12), take(run))
    uploads._Uploader.finish = lambda *arguments: (time.sleep(12), stock(*arguments))


@pytest.mark.slow
def test_a_transfer_may_take_longer_than_the_timeout(project, own_cache):
    remote = "--trainer.default_root_dir=memory://bucket"
    Job.fit(project, *strategy_with("0:00:10"), remote, setups={0: transfer_slowly}).ok()
