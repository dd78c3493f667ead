"""Interrupt a run again and again, and compare its end with an unbroken run's."""

import errno
import fcntl
import glob
import os
import random
import shutil
import signal
import socket
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

from steadygpt.cli.commands.cache import clear_cache
from steadygpt.support import locks
from tests.support import ROOT
from tests.support.forked import Command
from tests.support.run_state import curves, differences

WAYS = {"closed pipe": signal.SIGINT} | {
    number.name: number for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
}
STEPS_PER_INTERRUPTION = 12
# Dropout, accumulation, loader workers, intervals that fall anywhere in an epoch, and recovery.
SETTINGS = """
--data.bpe_vocab_size 300 --data.context_length 32
--data.batch_size 5 --data.num_workers 2 --data.val_fraction 0.02
--model tests.support.trouble.Troubled --model.period 60
--model.n_layers 1 --model.emb_dim 32 --model.dropout 0.1 --model.peak_lr 0.02
--trainer.accumulate_grad_batches 3 --trainer.val_check_interval 21 --trainer.log_every_n_steps 1
--trainer.gradient_clip_val 1 --trainer.accelerator cpu --checkpoint.every_n_train_steps 3
--checkpoint.save_top_k 3 --checkpoint.background true --early_stopping.patience null
--recovery.enabled true --recovery.window 16 --recovery.patience 3 --recovery.lr_factor 0.99
--sample.max_new_tokens 4
"""


def close_the_pipe(*_: object) -> None:
    reading, writing = os.pipe()
    os.close(reading)
    os.dup2(writing, 1)
    os.dup2(writing, 2)


def without_flock(host: str) -> None:
    """As on a machine of that name, whose filesystem has no `flock`."""

    def flock(*_: object) -> None:
        raise OSError(errno.ENOSYS, "Function not implemented")

    fcntl.flock, socket.gethostname, locks.LEASE_SECONDS = flock, lambda: host, 1.5


def _set_up(host: str | None) -> None:
    signal.signal(signal.SIGUSR2, close_the_pipe)
    if host:
        without_flock(host)


def _clear(cache: Path) -> None:
    with mock.patch.dict(os.environ, STEADYGPT_CACHE=str(cache)):
        clear_cache()


def _overwrite_tokens(cache: Path) -> None:
    for file in cache.glob("v1/tokens/*/train.bin"):
        file.write_bytes(file.read_bytes()[::-1])


def soak(
    folder: Path, interruptions: int, seed: int, extra: list[str], server=None
) -> tuple[Counter, Counter, list]:
    """The interruptions and the mishaps that it met, by kind, and what differs at the end.

    The run lies inside its own folder of text. With an `S3Server` it is kept there instead, and
    half the launches begin with an empty disk.
    """
    steps, cache = STEPS_PER_INTERRUPTION * interruptions + 30, folder / "cache"
    (work := folder / "work").mkdir()
    shutil.copy(ROOT / "configs/texts/the_ferry.txt", work)

    def start(name: str, host: str | None = None) -> Command:
        root = f"{server.url}/{name}" if server and name == "broken" else work / name
        where = [
            "--data.path",
            work,
            "--trainer.default_root_dir",
            root,
            "--trainer.max_steps",
            steps,
        ]
        arguments = ["fit", *SETTINGS.split(), *where, "--auto_resume", *extra]
        (folder / "log").unlink(missing_ok=True)
        setup = partial(_set_up, host)
        return Command(arguments, folder / "log", setup, STEADYGPT_CACHE=str(cache))

    def finish(command: Command) -> None:
        if command.wait(3600) != 0:
            raise RuntimeError(command.output)

    command = start("unbroken")
    began = time.monotonic()
    command.wait_until(lambda: "time left" in command.output)
    training_began = time.monotonic()
    finish(command)
    startup, training = training_began - began, time.monotonic() - training_began

    runs = cache / "v1/remote" if server else work
    inside = "*/broken/*/*" if server else "broken/*/*"
    moments = {
        "any": lambda: True,
        "save": lambda: glob.glob(f"{inside}/checkpoints/.*.partial", root_dir=runs),
        "recovery": lambda: "Going back" in command.output,
    } | (
        {"upload": lambda: glob.glob(f"{inside}/.outbox/*/run.json", root_dir=runs)}
        if server
        else {}
    )
    mishaps = {"cache cleared": _clear, "tokens overwritten": _overwrite_tokens}
    chance, made, mishaps_met = random.Random(seed), Counter(), Counter()
    for number in range(interruptions):
        way = chance.choice([*WAYS, "SIGKILL"])
        aims = [*moments, "any", "save", *["start-up"] * (way != "closed pipe")]
        mishap = chance.choice([*mishaps, "no flock", "damaged run.json", *[None] * 8])
        if mishap == "damaged run.json":
            for record in runs.glob(f"{inside}/run.json"):
                record.write_text(record.read_text()[:50])
                mishaps_met[mishap] += 1
        mishaps_met["no flock"] += mishap == "no flock"
        aim = chance.choice(aims)
        command = start("broken", f"machine-{number}" if mishap == "no flock" else None)
        if aim == "start-up":
            time.sleep(chance.uniform(0, startup))
        else:
            command.wait_until(lambda: "time left" in command.output)  # noqa: B023
            if mishap in mishaps:
                mishaps[mishap](cache)
                mishaps_met[mishap] += 1
            if aim != "recovery":
                time.sleep(chance.uniform(0, 0.5 * training / interruptions))
            command.wait_until(moments[aim])
            time.sleep(chance.uniform(0, 0.05) * (aim in ("recovery", "upload")))
        if way == "closed pipe":
            command.send(signal.SIGUSR2)
            time.sleep(chance.uniform(0.01, 0.1))
        command.send(WAYS[way])
        status = command.wait()
        if status == 0 and ("finished" in command.output.lower() or way == "closed pipe"):
            break  # it ran to its end before the signal came
        has_noticed = mishap == "tokens overwritten" and status == 1
        if status != 128 + WAYS[way] and aim != "start-up" and not has_noticed:
            raise RuntimeError(f"Exit status {status} after {way}:\n{command.output}")
        made["its own check" if has_noticed else way, aim] += 1
        if server and chance.random() < 0.5:
            shutil.rmtree(runs, ignore_errors=True)
    finish(start("broken"))
    if server:
        server.download("broken", work / "broken")
    # A run that is stopped before its first save starts again in a new folder.
    ends = [max(work.glob(f"{name}/*/version_*"), key=_number) for name in ("unbroken", "broken")]
    if len(curves(ends[0])["train_loss"]) != steps:
        raise RuntimeError("The unbroken run did not log every step.")
    return made, mishaps_met, differences(*ends)


def _number(run: Path) -> int:
    return int(run.name.removeprefix("version_"))
