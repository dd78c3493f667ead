"""An export compares a full fine-tune only with the weights that it began with."""

import shutil

import pytest

from tests.helpers import peer
from tests.support.tuning import bases, transformers, tuning  # noqa: F401


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "qwen2"])  # the first gains a template's tokens
def test_a_base_that_was_replaced_is_not_taken_for_the_runs_own(project, bases, family):  # noqa: F811
    def export(output):
        flags = "--format=hf", "--dtype=bf16", f"--output={output}"
        return project.steady("export", project.run(), *flags).ok().out

    shutil.copytree(bases[family], "base")
    project.fit(*tuning("base")).ok()
    assert "of the tuning" not in export("first")

    model = peer("transformers").AutoModelForCausalLM.from_pretrained("base")
    model.get_input_embeddings().weight.data *= 1.5
    model.save_pretrained("base")
    assert "how much of the tuning is left is not known" in export("second")
