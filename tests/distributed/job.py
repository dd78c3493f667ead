"""A job of several real processes, each of which can be signalled alone."""

import tempfile

from tests.support.run_state import curves

MEETING_FILE = "STEADYGPT_MEETING_FILE"  # by which the processes of one machine find each other
OVERLAYS = {name: ["--config", f"configs/{name}.yaml"] for name in ("ddp", "zero", "fsdp")}
# Twelve windows in a step, on any number of processes.
ANY_WIDTH = [
    *("--data.global_batch_size", 12, "--trainer.accumulate_grad_batches", 1),
    *("--trainer.val_check_interval", 4, "--trainer.max_steps", 20),
]


class Job:
    def __init__(self, folder, *arguments, processes=2, machines=1, setups=None, of_rank=None):
        """`setups` and `of_rank` give some ranks a function to call first, and more arguments."""
        from tests.support.forked import Command

        meeting = {MEETING_FILE: f"{tempfile.mkdtemp(dir=folder)}/meeting"}
        where = ["--trainer.devices", processes // machines, "--trainer.num_nodes", machines]
        self.ranks = [
            Command(
                [*arguments, *where, *(of_rank or {}).get(rank, [])],
                folder / f"log{rank}",
                (setups or {}).get(rank),
                LOCAL_RANK=str(rank % (processes // machines)),
                NODE_RANK=str(rank // (processes // machines)),
                MASTER_ADDR="127.0.0.1",
                **meeting,
            )
            for rank in range(processes)
        ]

    @classmethod
    def fit(cls, project, *arguments, **options):
        return cls(project.folder, "fit", "--config", project.config, *arguments, **options)

    @property
    def output(self):
        return "".join(command.output for command in self.ranks)

    def statuses(self):
        return [command.wait(120) for command in self.ranks]

    def ends_with(self, status):
        assert self.statuses() == [status] * len(self.ranks), self.output
        assert "Traceback" not in self.output
        return self

    def ok(self):
        self.ends_with(0)
        assert not any(command.output for command in self.ranks[1:]), self.output
        return self


def largest_gap(a, b, tag):
    first, second = (dict(curves(run)[tag]) for run in (a, b))
    assert first.keys() == second.keys()
    return max(abs(first[step] - second[step]) for step in first)
