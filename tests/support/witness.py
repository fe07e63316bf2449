"""Write down each prompt's tokens and the model's answer, which most routes do not show.

With `TEST_SCRIPT`, a JSON file that lists texts, each of those takes the place of one reply.
"""

import json
import os
from pathlib import Path

from scrbench.client import Reply


def install():
    from sglang.srt.managers.tokenizer_manager import TokenizerManager as Manager

    generate, create, prompts = Manager.generate_request, Manager._create_tokenized_object, {}
    script = os.environ.get("TEST_SCRIPT")
    texts = json.loads(Path(script).read_text()) if script else []

    def tokenized(manager, obj, *args, **kwargs):
        result = create(manager, obj, *args, **kwargs)
        prompts[obj.rid] = list(result.input_ids)
        return result

    async def generate_request(manager, obj, request=None):
        obj.return_logprob, obj.top_logprobs_num, obj.logprob_start_len = True, 5, -1
        text = texts.pop(0) if texts else None
        async for output in generate(manager, obj, request):
            if output["meta_info"]["finish_reason"]:
                seen = [prompts.pop(obj.rid), output["output_ids"], output["meta_info"]]
                with open(os.environ["TEST_WITNESS"], "a") as file:
                    print(json.dumps(seen, default=str), file=file)
            if text is None:
                yield output
        # SGLang's parsers expect a stream in small pieces.
        going = {"meta_info": output["meta_info"] | {"finish_reason": None}}
        for end in range(1, len(text)) if text and obj.stream else ():
            yield output | going | {"text": text[:end]}
        if text is not None:
            yield output | {"text": text}

    Manager.generate_request, Manager._create_tokenized_object = generate_request, tokenized


class Witness:
    def __init__(self, path):
        self._path = path
        self.env = {"TEST_PATCH": "support.witness:install", "TEST_WITNESS": str(path)}

    def all(self):
        return list(map(_read, self._path.read_text().splitlines()))

    def last(self):
        return _read(self._path.read_text().splitlines()[-1])


def _read(line):
    prompt, tokens, meta = json.loads(line)
    return prompt, Reply(tokens, meta)
