"""What TensorBoard shows of a run: a page of charts, and a table of settings."""

from collections.abc import Mapping

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

# Only this page can put two scalars on one chart. Its smoothing is turned off, since it would draw
# the few validations late and too high.
ADDRESS = "http://localhost:6006/#custom_scalars&_smoothingWeight=0"

# Each chart's title, and patterns for the names of its scalars.
CHARTS = {
    "Training and validation loss": ["^train_loss$", "^val_loss$"],
    "Learning rate": ["^lr$"],
    "Gradient norm, before clipping": ["^grad_norm$"],
}

# The table opens with five settings, and then the scores. The number of steps is not among them,
# since TensorBoard keeps the values of a run's first launch, and a run can be trained on.
LEADING_SETTINGS = (
    "data.batch_size",
    "model.dropout",
    "model.emb_dim",
    "model.n_layers",
    "model.peak_lr",
)
SCORES = ("best_val_loss", "val_loss", "val_bits_per_byte")


def write_dashboard(writer: SummaryWriter, settings: Mapping[str, float | str]) -> None:
    """Write the layout of the charts, and this run's row in the table of settings."""
    charts = {title: ["Multiline", patterns] for title, patterns in CHARTS.items()}
    writer.add_custom_scalars({"Training": charts})

    # The table's three records are written by hand. `add_hparams` would put them in a separate
    # run, and log a value for each score.
    columns, row, status = hparams(dict(settings), dict.fromkeys(SCORES))
    _put_leading_settings_first(columns)
    assert writer.file_writer  # `add_custom_scalars` has opened it, if it was closed
    for summary in (columns, row, status):
        writer.file_writer.add_summary(summary)


def _put_leading_settings_first(columns: Summary) -> None:
    """Put `LEADING_SETTINGS` first in the table, by marking them as differing between runs.

    TensorBoard sorts the columns by that mark, and then by name.
    """
    # The table's description is a serialized protobuf inside the summary, so unpack and repack it.
    plugin_data = columns.value[0].metadata.plugin_data
    table = HParamsPluginData.FromString(plugin_data.content)
    for column in table.experiment.hparam_infos:
        column.differs = column.name in LEADING_SETTINGS
    plugin_data.content = table.SerializeToString()
