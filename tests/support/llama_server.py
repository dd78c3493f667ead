"""llama.cpp's server on loopback, to ask an export through its chat endpoint."""

import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx


def answers_of(model: str | Path, chats: list[list[dict]], most_tokens: int) -> list[str]:
    return [reply["content"] for reply in replies_of(model, chats, most_tokens)]


def replies_of(model: str | Path, chats: list[list[dict]], most_tokens: int, **more) -> list[dict]:
    """Greedy, and with keys and values in fp32 as ours are. Flash attention would round them."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    exact = "-ctk f32 -ctv f32 --flash-attn off"
    command = f"llama-server --host 127.0.0.1 --port {port} {exact} -np 1 -m".split()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen([*command, model], **quiet) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client,
    ):
        try:
            for _ in range(600):
                with suppress(httpx.TransportError):
                    if server.poll() is not None or client.get("/health").is_success:
                        break
                time.sleep(0.1)
            options = {"temperature": 0, "max_tokens": most_tokens} | more
            replies = [
                client.post("/v1/chat/completions", json=options | {"messages": messages})
                for messages in chats
            ]
        finally:
            server.kill()
    return [each.raise_for_status().json()["choices"][0]["message"] for each in replies]
