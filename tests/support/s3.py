"""An S3 server on loopback, from moto, with dummy keys."""

import logging
import os
import secrets
from pathlib import Path

import s3fs
from moto.server import ThreadedMotoServer


class S3Server:
    """Its files outlive `stop`, since moto keeps them in this process."""

    def __init__(self) -> None:
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.port, self.bucket = 0, f"bucket-{secrets.token_hex(4)}"
        self.start()
        endpoint, key, secret = f"http://127.0.0.1:{self.port}", "dummy-key", "dummy-secret"
        self.url = f"s3://{self.bucket}"
        self.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
            "no_proxy": "127.0.0.1",
        }

    def start(self) -> None:
        self._server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self._server.start()
        self.port = self._server.get_host_and_port()[1]

    def stop(self) -> None:
        self._server.stop()
        self._server._server.server_close()

    def connect(self) -> None:
        """Once `environment` has been put into this process's own."""
        assert self.environment.items() <= os.environ.items()
        s3fs.S3FileSystem.clear_instance_cache()
        self.files = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
        self.files.mkdir(self.bucket)

    def download(self, folder: str, target: Path) -> Path:
        self.files.get(f"{self.bucket}/{folder}/", str(target), recursive=True)
        return target
