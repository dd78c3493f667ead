"""`predict` refuses logits that would not fit, and only where it knows the machine's memory."""

from pathlib import Path

from steadygpt.cli.commands import scoring


def test_predict_is_refused_only_where_the_memory_is_known_to_be_short(
    project, unbroken, monkeypatch
):
    predict = "predict", "--ckpt_path", unbroken.last, "--output", "logits.pt"
    monkeypatch.setattr(scoring, "memory_bytes", lambda device: 1000)
    project.steady(*predict).refused("The logits would take")
    monkeypatch.setattr(scoring, "memory_bytes", lambda device: None)  # as on Windows
    project.steady(*predict).ok()
    assert Path("logits.pt").is_file()
