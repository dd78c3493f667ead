"""What the event files tell TensorBoard to show."""

import re
from itertools import accumulate

import pytest
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams import metadata

from tests.helpers import during_step, without_plots
from tests.support.run_state import curves, events


def test_the_charts_are_both_losses_and_then_the_rate_and_the_norm(unbroken):
    (event,) = events(unbroken.run()).Tensors("custom_scalars__config__")
    (category,) = Layout.FromString(event.tensor_proto.string_val[0]).category
    scalars = [*curves(unbroken.run()), "val_loss_by_source/a.txt"]
    shown = [
        {name for name in scalars for pattern in chart.multiline.tag if re.match(pattern, name)}
        for chart in category.chart
    ]
    assert shown == [{"train_loss", "val_loss"}, {"lr"}, {"grad_norm"}]
    assert not category.closed


def test_the_table_leads_with_five_settings_and_the_best_loss(unbroken):
    content = events(unbroken.run()).PluginTagToContent("hparams")[metadata.EXPERIMENT_TAG]
    table = metadata.parse_experiment_plugin_data(content)
    leading = [column.name for column in table.hparam_infos if column.differs]
    assert len(leading) == 5 and "model.peak_lr" in leading
    scores = [column.name.tag for column in table.metric_infos]
    assert scores[0] == "best_val_loss" and set(scores) <= set(curves(unbroken.run()))


@pytest.mark.slow
def test_the_best_loss_is_the_lowest_so_far_also_after_a_crash(project):
    overfitting = "--model.peak_lr=0.3", "--model.min_lr=0.3", "--early_stopping.patience=null"
    with during_step(14, lambda module: 1 / 0), pytest.raises(ZeroDivisionError):
        project.fit(*overfitting)
    project.resume().ok()
    logged = curves(project.run())
    steps, losses = zip(*logged["val_loss"], strict=True)
    assert logged["best_val_loss"] == list(zip(steps, accumulate(losses, min), strict=True))
    assert logged["best_val_loss"] != logged["val_loss"]
    assert logged["best_val_loss"][-1][1] == pytest.approx(project.record()["best_val_loss"])


def test_the_report_does_not_take_the_best_loss_for_a_curve_of_the_users(
    unbroken, steady, tmp_path
):
    with without_plots():
        steady("report", unbroken.run(), "--output=out").ok()
    headings = re.findall("<h2.*?</h2>", (tmp_path / "out/report.html").read_text("utf-8"))
    assert headings and not any("logged" in heading for heading in headings)
