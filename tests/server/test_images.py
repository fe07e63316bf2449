"""Screenshots on Qwen3.5, against Transformers' image model."""

import base64
import io
import json
import re
import subprocess
import sys
from ctypes.util import find_library
from itertools import groupby

import PIL.Image
import pytest
from support.servers import RETRACT_OFTEN
from transformers import AutoConfig

from scrbench import arms, drafts, screens, workloads
from scrbench.client import request_body

pytestmark = pytest.mark.cpu_only

FLAGS = ["--max-running-requests", 4, "--context-length", 4096, "--skip-server-warmup"]
# Without SGLang's cache of embeddings, every image in a gap is encoded.
ENV = {"TEST_PATCH": "support.faults:log_encoded_images", "SGLANG_VLM_CACHE_SIZE_MB": "0"}


@pytest.fixture(scope="module")
def server(lab):
    faults = ["images_take_the_positions_of_text"]
    with lab.serve(*FLAGS, model=lab.model("qwen3_5_vision"), env=ENV, faults=faults) as running:
        yield running


@pytest.fixture(scope="module")
def config(lab):
    return AutoConfig.from_pretrained(lab.model("qwen3_5_vision"))


@pytest.fixture
def image(config, editor):
    return lambda rows=8, columns=8: screens.tokens(config, editor.text(1)[0], rows, columns)


def join(*parts):
    return [token for part in parts for token in part]


def images_reused(prompt, report):
    """For each image, whether a span has it. None may have a part of one."""
    reused = [any(s.target <= at < s.end for s in report.spans) for at in range(len(prompt))]
    groups = groupby(zip(prompt, reused, strict=True), key=lambda pair: pair[0])
    flags = [{flag for _, flag in own} for token, own in groups if screens.Screen.of(token)]
    assert all(len(each) == 1 for each in flags)
    return [each.pop() for each in flags]


@pytest.mark.release
@pytest.mark.parametrize("edit", ["deleted", "inserted", "moved", "reshaped"])
def test_an_earlier_image_is(server, editor, image, edit):
    a, b, c, d = (editor.text(100) for _ in range(4))
    first, second, third = image(), image(6, 10), image(12, 5)
    prompt, expected = {
        "deleted": (join(a, b, second, c, third, d), [True, True]),
        "inserted": (
            join(a, image(3, 9), first, b, second, c, third, d),
            [False, False, True, True],
        ),
        "moved": (join(a, b, second, c, first, third, d), [True, False, False]),
        "reshaped": (join(a, image(4, 16), b, second, c, third, d), [False, True, True]),
    }[edit]
    session = server.session()
    session.send(join(a, first, b, second, c, third, d))
    logged = len(server.server.output())
    report = session.send(prompt + editor.text(20), scr={"repair_tokens": 40})
    assert images_reused(prompt, report) == expected
    assert server.server.output()[logged:].count("encoded an image") == expected.count(False)
    if edit == "reshaped":  # No token has moved, but the keys have turned.
        assert [span.shift for span in report.spans] == [0] * len(report.spans)
    # The record has the new positions.
    assert session.send(session.tokens + image() + editor.text(9)).computed_tokens < 80
    assert session.send(image(2, 7) + session.tokens[30:]).reused_tokens > 300


@pytest.mark.release
def test_a_blank_image_is_not_its_transpose(server, editor, config):
    """Their patches are the same, and so are their numbers of tokens."""
    session, before, after = server.session(), editor.text(100), editor.text(300)
    session.send(join(before, screens.tokens(config, 0, 4, 16), after))
    prompt = join(before, screens.tokens(config, 0, 16, 4), after)
    assert images_reused(prompt, session.send(prompt)) == [False]


def test_text_requests(server):
    server.run_chain(6)


def test_an_agent_that_keeps_three_screenshots(server, config):
    scripts = workloads.screenshots(config, 1 / 4, 1).scripts(0)
    stock, scr = (
        sum(
            reply.report.computed_tokens
            for reply in arm(server.client).run(scripts, 1, 1).replies[0]
        )
        for arm in (arms.PrefixCache, arms.Scr)
    )
    assert scr <= 0.65 * stock


def test_a_bad_image_gets_stocks_error_and_the_session_goes_on(server, editor, image):
    session, old = server.session(), join(editor.text(100), image(), editor.text(300))
    session.send(old)
    PIL.Image.new("RGB", (2304, 2304)).save(huge := io.BytesIO(), "PNG")
    for data in (b"no picture", huge.getvalue()[:200], huge.getvalue()):
        url = "data:image/png;base64," + base64.b64encode(data).decode()
        body = request_body(old, 1) | {"image_data": [url]}
        plain, own = (
            server.client.http.post("/generate", json=body | fields)
            for fields in ({}, {"session_id": session.id})
        )
        assert plain.is_error
        assert own.status_code == plain.status_code
        assert own.json()["error"]["message"][:60] == plain.json()["error"]["message"][:60]
    assert session.send(old[:90] + old[166:]).reused_tokens > 200


@pytest.mark.skipif(not find_library("avformat"), reason="SGLang needs FFmpeg for a video")
def test_a_video_is_served_plainly(server, editor, config):
    first, *frames = (screens.Screen(0, seed, 4, 4).picture() for seed in range(1, 9))
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=frames, duration=500)
    url = "data:video/gif;base64," + base64.b64encode(file.getvalue()).decode()
    marks = config.vision_start_token_id, config.video_token_id, config.vision_end_token_id
    old, fields = join(editor.text(50), marks, editor.text(300)), {"video_data": [url]}
    server.client.generate(old, session_id="video", **fields)
    own = server.client.generate(old[20:], session_id="video", **fields)
    plain = server.client.generate(old[20:], cache_salt="plain", **fields)
    assert (own.report.reason, own.tokens) == ("unsupported_request", plain.tokens)


def test_several_samples_are_served_plainly(server, editor, image):
    session, old = server.session(), join(editor.text(100), image(), editor.text(300))
    session.send(old)
    (reply, _) = server.client.samples(old[20:], 1, 2, session_id=session.id)
    assert reply.report.reason == "unsupported_request"
    assert server.oracle.exact_error(old[20:], reply) < server.lab.tolerance


def test_replay_counts_images_as_the_server_does(server, editor, tmp_path):
    def shot(seed):
        picture = screens.Screen(0, seed, 7, 9).picture().resize((333, 250 + seed))
        picture.save(file := io.BytesIO(), "JPEG")
        url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    def step(number, shown):
        text = {"type": "text", "text": " ".join(f"click {number}{n}" for n in range(30))}
        return {"role": "user", "content": [text, *[shot(40 * number)] * shown]}

    turns = [[step(n, n > turn - 2) for n in range(turn + 1)] for turn in range(4)]
    log = tmp_path / "log.jsonl"
    log.write_text("\n".join(json.dumps({"session_id": "s", "messages": m}) for m in turns))
    command = [sys.executable, "-m", "scr", "replay", log, "--url", server.server.url, "--json"]
    result = json.loads(subprocess.check_output(command))
    assert not result["warnings"]
    for turn in result["turns"]:
        live = sum(turn["live"][f"{kind}_tokens"] for kind in ("prefix", "reused", "computed"))
        assert live == turn["prompt_tokens"] > 200
    last = result["turns"][-1]
    assert last["scr"]["spans"][-1] == last["live"]["spans"][-1]


@pytest.mark.slow
def test_with_mtp_chunks_and_retraction(lab, editor, image, tmp_path):
    model, flags = drafts.build("NEXTN", lab.model("qwen3_5_vision"), tmp_path)
    flags += [*FLAGS, "--chunked-prefill-size", 128, "--page-size", 16]
    with lab.serve(*flags, model=model, env=RETRACT_OFTEN) as running:
        assert running.client.info()["scr"]["reuses_images"]
        session, steps = running.session(), [editor.text(70) + image(9, 11) for _ in range(5)]
        session.send(join(*steps[:3], [7] * 20))
        prompts = [join(*steps[1:4], [7] * 20), join(*steps[2:], [8] * 20)]
        assert all(report.spans for report in session.send_together(prompts))


def test_the_self_check_covers_the_positions_of_images(server):
    finding = server.finding("images_take_the_positions_of_text")
    assert "Requests with images will reuse no span: layer 1's" in finding
    assert "reuses_images=False" in finding


def test_optional_checks_that_raise_only_warn_and_leave_images_to_sglang(lab, editor, image):
    env = {"TEST_PATCH": "support.faults:both_optional_checks_raise"}
    flags = [
        *FLAGS,
        "--cuda-graph-backend-prefill",
        "breakable",
        "--cuda-graph-bs-prefill",
        48,
        128,
    ]
    with lab.serve(*flags, model=lab.model("qwen3_5_vision"), env=env) as running:
        for fallback in ("will not replay the prefill graph", "will reuse no span"):
            assert f"{fallback}: its self-check raised KeyError" in running.server.output()
        settings = running.client.info()["scr"]
        assert (settings["replays_graphs"], settings["reuses_images"]) == (False, False)

        session, old = running.session(), join(editor.text(50), image(), editor.text(200))
        session.send(old)
        assert session.send(old[10:]).reason == "unsupported_request"

        # Such a request shares no batch with spans, whichever comes first.
        text, logged = editor.text(300), len(running.server.output())
        session.send(text)
        reports = session.send_together([old[20:], text[20:], old[30:], text[60:]])
        assert [bool(report.spans) for report in reports] == [False, True] * 2
        assert set(re.findall(r"#new-seq: (\d+)", running.server.output()[logged:])) == {"1"}


@pytest.mark.slow
def test_the_moe_form(lab, editor, image):
    with lab.serve(*FLAGS, model=lab.model("qwen3_5_moe_vision")) as running:
        session, old = running.session(), join(image(), editor.text(90), image(), editor.text(90))
        session.send(old)
        assert images_reused(old[66:], session.send(old[66:])) == [True]


def test_truncation_counts_images_as_the_model_will(server):
    def shown(shade):
        PIL.Image.new("RGB", (700, 500), (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        image = {"type": "input_image", "image_url": url, "detail": "auto"}
        return [{"role": "user", "content": [image]}, {"role": "assistant", "content": "Seen."}]

    items = [*join(*map(shown, range(16))), {"role": "user", "content": "And now?"}]
    body = {"model": str(server.model), "input": items, "max_output_tokens": 4}
    assert "longer than" in server.client.http.post("/v1/responses", json=body).text
    response = server.client.post("/v1/responses", **body, truncation="auto").json()
    assert 2048 < response["usage"]["input_tokens"] < 4096
