"""What the fork server imports once for all its children."""

from steadygpt.support import startup

with startup.long_lived_imports():
    startup.import_lightning()
    import s3fs  # noqa: F401  # Lightning and TensorBoard import it and boto3, if they are installed
    import torch.distributed.checkpoint
    import torch.distributed.fsdp
    import torch.distributed.optim
    import torch.utils.tensorboard  # noqa: F401

    from steadygpt.cli.commands import fit  # noqa: F401
    from steadygpt.cli.parser import stock_parser

    stock_parser("fit")
