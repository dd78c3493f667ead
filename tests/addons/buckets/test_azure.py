"""Azure's client, adlfs, answers `find` for one file with a list, and not with its details."""

import shutil

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem


class LikeAzure(MemoryFileSystem):
    protocol = "likeazure"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("likeazure://"))

    def find(self, path, *args, **kwargs):
        if self.isfile(path):
            return [self._strip_protocol(path)]
        return super().find(path, *args, **kwargs)


@pytest.fixture
def box(tmp_path):
    fsspec.register_implementation("likeazure", LikeAzure, clobber=True)
    return f"likeazure://{tmp_path.name}"


@pytest.mark.slow
def test_one_file_is_read_and_a_run_is_uploaded(project, unbroken, box, own_cache):
    LikeAzure().pipe_file(f"{box}/text.txt", project.text.read_bytes())
    places = f"--data.path={box}/text.txt", f"--trainer.default_root_dir={box}"
    project.interrupt(6, *places)
    shutil.rmtree(own_cache)
    assert "from step 6" in project.fit(*places, "--auto_resume").ok().out
    (run,) = project.steady("runs", box, "--json").json()
    assert run["best_val_loss"] == unbroken.record()["best_val_loss"]
