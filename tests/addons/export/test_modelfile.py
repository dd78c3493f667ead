"""The Modelfile gives Ollama the model's own template and stop tokens."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from steadygpt import load
from steadygpt.addons.chat.chat_template import PLAIN, render
from steadygpt.addons.export.modelfile import modelfile
from tests.addons.chat.test_chat_meaning import TOOLS, calling, of_trl, said, with_template
from tests.helpers import unavailable
from tests.support.tuning import TALK


def test_it_stands_beside_the_gguf_file_and_an_edited_one_is_set_aside(steady, tuned):
    export = "export", tuned("gpt2"), "--format=gguf", "--output=a.gguf", "--overwrite"
    assert "ollama create NAME -f a.Modelfile" in steady(*export).ok().out
    written = Path("a.Modelfile").read_text()
    assert 'FROM "./a.gguf"' in written and 'PARAMETER stop "<|im_end|>"' in written
    assert "Set aside" not in steady(*export).ok().err
    Path("a.Modelfile").write_text(edited := written.replace("num_ctx 256", "num_ctx 99"))
    steady(*export).ok()
    assert Path("a.Modelfile.set_aside_1").read_text() == edited != written


@pytest.fixture
def ollama(tmp_path):
    if not shutil.which("ollama"):
        unavailable("ollama is not on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    own = {"OLLAMA_HOST": host, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1", "no_proxy": "*"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": os.environ | own}
    with (
        subprocess.Popen(["ollama", "serve"], **quiet) as server,
        httpx.Client(base_url=f"http://{host}", trust_env=False, timeout=120) as client,
    ):

        def ask(file, messages, **more):
            subprocess.run(["ollama", "create", "tuned", "-f", file], check=True, **quiet)
            asked = {"model": "tuned", "messages": messages, "stream": False} | more
            return client.post("/api/chat", json=asked).raise_for_status().json()

        try:
            for _ in range(300):
                with suppress(httpx.TransportError):
                    client.get("/")
                    break
                time.sleep(0.1)
            yield ask
        finally:
            server.terminate()


@pytest.mark.slow
def test_ollama_renders_each_template_as_we_do_and_gives_our_answer(steady, tuned, ollama):
    steady("export", run := tuned("llama3"), "--format=gguf", "--output=a.gguf").ok()
    greedy = {"temperature": 0, "num_predict": 12}
    answer = ollama("a.Modelfile", TALK[1:2], options=greedy)["message"]["content"]
    assert answer.strip() == load(run).chat(TALK[1:2], 12, temperature=0).strip()

    results = [said("user", "Go."), calling(n=1), said("tool", "Done."), TALK[2], TALK[3]]
    for name in ("plain", "smollm2", "llama3", "qwen2_5", "qwen3", "deepseek_r1_distill"):
        tokenizer = with_template(PLAIN if name == "plain" else of_trl(name))
        Path("b.Modelfile").write_text(modelfile(tokenizer, "a.gguf", 4096))
        chats = [(TALK[:2], None), (TALK[1:4], None)]
        chats += [(TALK[2:4], None), ([TALK[0], *TALK[2:4]], None)]  # as a long one is cut
        if name in ("plain", "qwen2_5"):
            chats += [(results, TOOLS), ([TALK[0], *results[:3]], TOOLS)]
            chats += [(results[1:], TOOLS), (results[2:], TOOLS), ([*results[:3], TALK[3]], TOOLS)]
        for messages, tools in chats:
            shown = ollama(
                "b.Modelfile", messages, tools=tools, truncate=False, _debug_render_only=True
            )
            theirs, ours = (
                shown["_debug_info"]["rendered_template"],
                render(tokenizer, messages, tools=tools),
            )
            if tools:  # Ollama writes JSON without spaces, and gives each tool its properties
                theirs, ours = (
                    t.replace(" ", "").replace(',"properties":null', "") for t in (theirs, ours)
                )
            assert theirs == ours, name


ALTERNATING = (
    "{% if messages[0].role != 'user' %}{{ raise_exception('The user must begin') }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
)


@pytest.mark.slow
def test_in_a_chat_that_outgrows_the_context_each_turn_has_its_role(steady, tuned, ollama):
    steady("export", tuned("gpt2"), "--format=gguf", "--output=a.gguf").ok()
    chat = [said("user", "Tell me of the river. " * 99), said("assistant", "A"), said("user", "Q")]

    def shown(file):
        return ollama(file, chat, _debug_render_only=True)["_debug_info"]["rendered_template"]

    assert shown("a.Modelfile") == render(with_template(PLAIN), chat[1:])
    Path("b.Modelfile").write_text(modelfile(with_template(ALTERNATING), "a.gguf", 256))
    assert shown("b.Modelfile") == "[user]Q[assistant]"
