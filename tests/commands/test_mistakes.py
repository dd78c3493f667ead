from pathlib import Path

import pytest
import torch
import yaml


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("--data.path txet.txt", ["txet.txt", "Did you mean text.txt"]),
        ("--data.path my plays.txt", ["needs quotes: --data.path 'my plays.txt'"]),
        ("--sample.prompt=The old man", ["--sample.prompt 'The old man'"]),
        ("--data.context_length 2000", ["909 tokens", "needs 2001", "908 or less"]),
        ("--model.n_heads 3", ["(3)", "(16)", "1, 2, 4, 8, 16"]),
        ("--model.warmup 50", ["(50 steps)", "(24 steps)", "lower model.warmup"]),
        ("--model.n_layer 2", ["no setting model.n_layer", "model.n_layers"]),
        ("--model.lr 0.1", ["Did you mean", "model.peak_lr"]),
        ("--batch_size 2", ["Did you mean data.batch_size"]),
        ("--optimizer Adam", ["Did you mean model.optimizer"]),
        ("--model.n_layers two", ["model.n_layers", "two"]),
        ("--model.n_layers 0", ["model.n_layers is 0"]),
        ("--model.optimizer sgd", ["adamw", "muon"]),
        ("--model.peak_lr 0.0001", ["model.min_lr (0.001) is above"]),
        ("--model.peak_lr .nan", ["model.peak_lr"]),
        ("--model.qk_norm true", ["model.architecture to modern"]),
        ("--model.architecture modern --model.n_heads 16", ["even number"]),
        ("--model.dropout 1", ["model.dropout is 1"]),
        ("--model.init_from missing.ckpt", ["no model at missing.ckpt"]),
        ("--data.batch_size 0", ["data.batch_size is 0"]),
        ("--data.val_fraction 10", ["data.val_fraction is 10"]),
        ("--data.val_fraction 0.0001", ["raise data.val_fraction"]),
        ("--data.weights [1,2]", ["one weight"]),
        ("--data.encoding klingon", ["klingon"]),
        ("--data.tokenizer char --sample.prompt ж", ["'ж'"]),
        ("--trainer.max_steps -1", ["trainer.max_steps or trainer.max_epochs"]),
        ("--trainer.min_epochs 2", ["trainer.min_epochs is not supported"]),
        ("--trainer.val_check_interval 00:00:01:00", ["by the clock"]),
        ("--trainer.accumulate_grad_batches 0", ["trainer.accumulate_grad_batches is 0"]),
        ("--trainer.gradient_clip_val -1", ["trainer.gradient_clip_val is -1"]),
        ("--trainer.max_time soon", ["trainer.max_time"]),
        ("--trainer.precision 16-mixed", ["needs a GPU"]),
        ("--trainer.strategy nonsense", ["nonsense"]),
        ("--trainer.default_root_dir text.txt", ["Cannot make a run folder"]),
        ("--checkpoint.save_top_k -2", ["checkpoint.save_top_k is -2"]),
        ("--seed_everything -1", ["seed_everything is -1"]),
        ("--ckpt_path missing.ckpt", ["no checkpoint at missing.ckpt"]),
        ("--config configs/gpt_smal.yaml", ["Did you mean configs/gpt_small.yaml"]),
        ("--config text.txt", ["text.txt"]),
        ("stray", ["stray"]),
    ],
)
def test_a_mistake_is_refused_before_any_run_begins(project, mistake, named):
    assert project.fit(*mistake.split()).refused(*named).out == ""
    assert not Path("lightning_logs").exists()


def test_a_wrong_model_is_refused_before_the_text_is_read(project, own_cache):
    project.fit("--model.n_heads", 3).refused("n_heads")
    project.fit("--model.warmup", 50).refused("warmup")
    assert not own_cache.exists()


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is a GPU")
def test_asking_for_a_gpu_where_there_is_none(project):
    project.fit("--trainer.accelerator", "gpu").refused("no such GPU")


def test_commands_without_what_they_need(steady, unbroken):
    steady("train").refused("Did you mean fit")
    steady("fit").refused("--data.path")
    steady("validate", "--config", unbroken.config).refused("--ckpt_path")


CONFIG = "data:\n  path: café.txt # the text\nmodel:\n  peak_lr: 3e-3\n"


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode("utf-8-sig"),
        CONFIG.replace("\n", "\r\n").encode("utf-16"),
        CONFIG.encode("cp1252"),
        CONFIG.replace("  ", "\t").encode(),
        CONFIG.replace("  ", "\xa0\xa0").replace("é", "e\u0301").encode(),
        f"---\n{CONFIG}trainer:\n---\n".encode(),
    ],
    ids=["bom", "utf-16 crlf", "cp1252", "tabs", "no-break spaces, decomposed", "markers"],
)
def test_a_config_may_be_saved_in_any_way(steady, content):
    Path("a.yaml").write_bytes(content)
    printed = yaml.safe_load(steady("fit", "--config", "a.yaml", "--print_config").ok().out)
    assert (printed["data"]["path"], printed["model"]["peak_lr"]) == ("café.txt", 0.003)


@pytest.mark.parametrize(
    ("more", "named"),
    [
        (
            "  n_layer: 2\n",
            "line 5: There is no setting model.n_layer. Did you mean model.n_layers",
        ),
        ("  peak_lr: 1\n", "line 5: model.peak_lr is given twice"),
        ("modle:\n  n_layers: 2\n", "line 5: There is no setting modle. Did you mean model"),
        (" n_layers: 2\n", "line 5: not valid YAML"),
        ("trainer: 3\n", "line 5: trainer is a group"),
        ("  n_layers: many\n", "model.n_layers"),
    ],
)
def test_a_mistake_in_a_config_is_named_by_file_and_line(steady, more, named):
    Path("a.yaml").write_text(CONFIG + more, "utf-8")
    steady("fit", "--config", "a.yaml").refused("a.yaml", named)
