"""We remove or replace only what we wrote: in a bucket, and between two machines."""

import contextlib
import hashlib
import io
import random
import secrets
import shutil
import signal
import threading
import time
from pathlib import Path

import fsspec
import pytest
import torch

from steadygpt import AtomicCheckpointIO
from steadygpt.addons.buckets import sending, uploads
from steadygpt.support import files, locks
from tests.helpers import ROOT, during_step, posix_only
from tests.runs.test_ownership import RUN, snapshot
from tests.support.run_state import differences

QUICK = ("--sample.max_new_tokens=0", "--trainer.logger=false")


def identity(content):
    """The step and the weights, which stay when a resumed run saves its checkpoint again."""
    saved = torch.load(io.BytesIO(content), weights_only=True)
    weights = b"".join(weight.numpy().tobytes() for weight in saved["state_dict"].values())
    return saved["global_step"], hashlib.sha256(weights).hexdigest()[:8]


class Killed(BaseException):
    pass


class World:
    """Two machines and one bucket."""

    def __init__(self, project, monkeypatch, url):
        self.project, self.monkeypatch, self.url = project, monkeypatch, url
        self.storage, self.folder = fsspec.url_to_fs(url, skip_instance_cache=True)
        self.run = f"{self.folder}/{RUN}"
        monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
        monkeypatch.setattr(uploads, "SECONDS_TO_FINISH", 0)
        self.on("a")

    def on(self, machine):
        self.monkeypatch.setenv("STEADYGPT_CACHE", str(self.project.folder / f"cache_{machine}"))
        return self

    def fit(self, *arguments):
        return self.project.fit(f"--trainer.default_root_dir={self.url}", *QUICK, *arguments)

    def resume(self, *arguments, name=RUN):
        return self.project.steady("fit", f"--ckpt_path={self.url}/{name}", *arguments)

    def generate(self):
        return self.project.steady("generate", f"{self.url}/{RUN}", "--max_new_tokens=1")

    @contextlib.contextmanager
    def offline_after(self, renames):
        """That many files arrive, and then no more."""
        stock, left = sending._rename, [renames]

        def rename(*arguments):
            left[0] -= 1
            if left[0] < 0:
                raise ConnectionResetError
            stock(*arguments)

        with self.monkeypatch.context() as patch:
            patch.setattr(sending, "_rename", rename)
            yield

    def bucket(self):
        self.storage.invalidate_cache()
        return {name: self.storage.cat_file(name) for name in self.storage.find(self.folder)}

    def everything(self):
        caches = snapshot(self.project.folder / "cache_a") | snapshot(
            self.project.folder / "cache_b"
        )
        return self.bucket() | {str(path): content for path, content in caches.items()}

    def checkpoints(self):
        named = self.everything().items()
        return {
            identity(data) for name, data in named if name.endswith(".ckpt") and "/." not in name
        }

    def step_of_last(self):
        return identity(self.bucket()[f"{self.run}/checkpoints/last.ckpt"])[0]


@pytest.fixture
def world(project, monkeypatch):
    return World(project, monkeypatch, f"memory://{secrets.token_hex(4)}/exp[1]")


@pytest.fixture
def on_s3(project, monkeypatch, s3):
    return World(project, monkeypatch, f"{s3.url}/team/exp[1]")


@pytest.fixture
def retired(monkeypatch):
    """What top-k has pruned, and each `last.ckpt` that its own run has trained on from."""
    found, remove, replacing = set(), AtomicCheckpointIO.remove_checkpoint, files._replacing

    def note(path):
        if Path(path).exists():
            found.add(identity(Path(path).read_bytes()))

    def removing(self, path):
        note(path)
        remove(self, path)

    def saving(path):
        if path.name == "last.ckpt":
            note(path)
        return replacing(path)

    monkeypatch.setattr(AtomicCheckpointIO, "remove_checkpoint", removing)
    monkeypatch.setattr(files, "_replacing", saving)
    return found


def kill(module):
    raise Killed


def check_a_sequence(world, retired, seed):
    chance, copies = random.Random(seed), {}
    world.fit("--trainer.max_steps=8", "--model.decay_steps=99").ok()
    for turn in range(9):
        world.on(chance.choice("ab"))
        command = chance.choice(
            ["resume", "kill", "kill", "rewind", "branch", "generate", "copy", "fit"]
        )
        before, step = world.checkpoints(), world.step_of_last()
        top_k = [
            name for name in world.bucket() if name.startswith(f"{world.run}/checkpoints/step=")
        ]
        earlier = chance.choice(top_k).removeprefix(f"{world.folder}/")
        # Each at another rate, so that no two lines of training have the same weights.
        more = (
            f"--trainer.max_steps={step + chance.choice([6, 13])}",
            f"--model.peak_lr={0.01 + turn / 999}",
        )
        if command == "resume":
            world.resume(*more).ok()
        elif command == "kill":
            offline, killing = (
                world.offline_after(chance.randrange(6)),
                during_step(step + 10, kill),
            )
            with offline, killing, contextlib.suppress(Killed):
                assert world.resume(*more).status in (0, 1)
        elif command == "rewind":
            assert world.resume(*more, name=earlier).status in (0, 2)  # it may be set aside by now
        elif command == "branch":
            assert world.resume(*more, "--branch", name=earlier).status in (0, 2)
        elif command == "fit":
            world.fit("--auto_resume", "--trainer.max_steps=4", more[1], "--model.dropout=0.2").ok()
        elif command == "generate":
            unsent = {k: v for k, v in world.everything().items() if k.endswith("/.unsent")}
            kept = (world.folder, *(name.removesuffix(".unsent") for name in unsent))
            untouched = {k: v for k, v in world.everything().items() if k.startswith(kept)}
            world.generate().ok()
            assert untouched.items() <= world.everything().items()
        else:
            name = f"{world.run}/checkpoints/" + chance.choice(
                [f"mine{turn}", f"step=1-val_loss={turn}.0000"]
            )
            copies[f"{name}.ckpt"] = world.bucket()[f"{world.folder}/{earlier}"]
            world.storage.pipe_file(f"{name}.ckpt", copies[f"{name}.ckpt"])
        assert before - world.checkpoints() <= retired, (turn, command)
        assert copies.items() <= world.bucket().items(), (turn, command)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_no_checkpoint_is_lost_that_top_k_did_not_retire(world, retired, seed):
    check_a_sequence(world, retired, seed)


@pytest.mark.slow
def test_nor_on_s3(on_s3, retired):
    check_a_sequence(on_s3, retired, 6)


@pytest.mark.slow
@pytest.mark.parametrize("synced_steps", [16, 4])
def test_of_a_run_that_is_synced_back_the_later_one_goes_on(world, project, synced_steps):
    world.fit("--trainer.max_steps=8", "--model.decay_steps=24").ok()
    project.fit(
        f"--trainer.max_steps={synced_steps}", "--model.decay_steps=24", "--model.min_lr=0.002"
    ).ok()
    synced = identity(project.last.read_bytes())
    for path, content in snapshot(project.run()).items():
        world.storage.pipe_file(f"{world.run}/{path.relative_to(project.run())}", content)
    output = world.resume("--trainer.max_steps=17").ok().out
    assert f"from step {max(8, synced_steps)} " in output
    assert synced in world.checkpoints()


def test_a_checkpoint_that_is_put_in_the_way_during_training_is_set_aside(world, unbroken):
    last, theirs = f"{world.run}/checkpoints/last.ckpt", unbroken.last.read_bytes()
    with during_step(2, lambda module: world.storage.pipe_file(last, theirs)):
        world.fit("--trainer.max_steps=8").ok()
    assert world.bucket()[f"{world.run}/checkpoints/set_aside_1/last.ckpt"] == theirs
    assert world.step_of_last() == 8


@pytest.mark.slow
def test_reading_leaves_a_run_that_was_not_uploaded_and_resuming_sends_it(world):
    world.fit("--trainer.max_steps=4", "--model.decay_steps=24").ok()
    with world.offline_after(0):
        assert world.resume("--trainer.max_steps=24").status == 1
    world.on("b").resume("--trainer.max_steps=8", "--model.peak_lr=0.01").ok()
    theirs = identity(world.bucket()[f"{world.run}/checkpoints/last.ckpt"])
    before = snapshot("cache_a/v1/remote"), world.bucket()
    world.on("a").generate().ok()
    world.project.steady("report", f"{world.url}/{RUN}", "--json").ok()
    assert (snapshot("cache_a/v1/remote"), world.bucket()) == before
    assert "already finished" in world.resume().ok().out
    assert world.step_of_last() == 24
    assert identity(world.bucket()[f"{world.run}/checkpoints/set_aside_1/last.ckpt"]) == theirs


@pytest.mark.needs_addon("legacy")
@pytest.mark.slow
@posix_only
def test_a_second_machine_keeps_what_was_set_aside_with_its_shards(world):
    shutil.copytree(ROOT / "tests/fixtures/v2", ".", dirs_exist_ok=True)
    Path("shards/checkpoints/set_aside_1").mkdir()
    shutil.copy("shards/checkpoints/last.ckpt", "shards/checkpoints/set_aside_1")
    for path, content in snapshot("shards").items():
        world.storage.pipe_file(f"{world.run}/{path.relative_to('shards')}", content)
    kept = {k: v for k, v in world.bucket().items() if "/set_aside_1/" in k or "/shards/" in k}
    alone = "--trainer.strategy=auto", "--trainer.devices=1", "--checkpoint.sharded=false"
    world.resume(*alone, "--checkpoint.save_top_k=-1", "--trainer.max_steps=16").ok()
    earlier = next(name for name in world.bucket() if "/checkpoints/step=12" in name)
    world.on("b").resume(
        "--trainer.max_steps=20", name=earlier.removeprefix(f"{world.folder}/")
    ).ok()
    assert f"{world.run}/checkpoints/set_aside_2/last.ckpt" in world.bucket()
    assert kept.items() <= world.bucket().items()


@pytest.mark.slow
def test_brackets_and_keys_that_are_limited_to_a_prefix(on_s3, s3, unbroken, monkeypatch):
    kind, stock = type(s3.files), type(s3.files)._call_s3

    async def limited(self, method, *arguments, **options):
        """As S3 does, it also forbids asking for a file that is not there."""
        if not (options.get("Key") or options.get("Prefix") or "").startswith("team/"):
            raise PermissionError("Access Denied")
        try:
            return await stock(self, method, *arguments, **options)
        except FileNotFoundError:
            raise PermissionError("Forbidden") from None

    async def list_limited(self, bucket, *arguments, prefix="", **options):
        if not prefix.startswith("team/"):
            raise PermissionError("Access Denied")
        async for entry in listing(self, bucket, *arguments, prefix=prefix, **options):
            yield entry

    s3.files.pipe_file(f"{on_s3.folder}/text.txt", on_s3.project.text.read_bytes())
    fit = (
        f"--trainer.default_root_dir={on_s3.url}",
        f"--data.path={on_s3.url}/text.txt",
        "--auto_resume",
    )
    with monkeypatch.context() as patch:
        listing = kind._iterdir
        patch.setattr(kind, "_call_s3", limited)
        patch.setattr(kind, "_iterdir", list_limited)
        on_s3.project.interrupt(6, *fit)
        assert "from step 6" in on_s3.on("b").project.fit(*fit).ok().out
    for name, content in on_s3.bucket().items():
        (path := Path("copy", name.removeprefix(f"{on_s3.folder}/"))).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(content)
    assert differences(Path("copy", RUN), unbroken.run()) == []


def test_a_remote_folder_of_text_may_gain_a_file(world, story):
    for number in range(2):
        world.storage.pipe_file(
            f"{world.folder}/texts/{number}.txt", story[600 * number :][:600].encode()
        )
    world.project.interrupt(6, f"--data.path={world.url}/texts")
    world.storage.pipe_file(f"{world.folder}/texts/later.txt", story[2000:2600].encode())
    assert "Left out 1 file" in world.on("b").project.resume().ok().err


@posix_only
def test_a_signal_ends_the_wait_for_the_last_upload(world, monkeypatch):
    monkeypatch.setattr(uploads, "SECONDS_TO_FINISH", 600)
    monkeypatch.setattr(uploads, "SECONDS_AFTER_A_SIGNAL", 0)

    def signal_once_finished():
        while not any(
            '"finished"' in each.read_text()
            for each in Path("cache_a").glob(f"v1/remote/*/*/{RUN}/run.json")
        ):
            time.sleep(0.05)
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=signal_once_finished, daemon=True).start()
    with world.offline_after(0):
        result = world.fit("--trainer.max_steps=4")
    assert result.status == 143 and "Resume it on this machine" in result.err
    assert "already finished" in world.fit("--trainer.max_steps=4", "--auto_resume").ok().out
    assert world.step_of_last() == 4


@pytest.mark.slow
@pytest.mark.parametrize("way", ["--auto_resume --name=one", "--ckpt_path=one"])
def test_a_name_resumes_its_run_on_a_machine_that_has_older_unsent_work(world, way):
    with during_step(9, kill), pytest.raises(Killed):
        world.fit("--name=one", "--trainer.max_steps=12")
    (copy,) = world.project.folder.glob(f"cache_a/*/remote/**/{RUN}")
    (copy / files.UNSENT).touch()
    world.on("b").resume("--trainer.max_steps=16").ok()
    assert "no effect" not in world.on("a").fit(*way.split(), "--trainer.max_steps=20").ok().err
    assert world.step_of_last() == identity((copy / "checkpoints/last.ckpt").read_bytes())[0] == 20
    assert not any("version_1" in name for name in world.bucket())
