# Never built: the project has had no Docker engine and no GPU to try it on.
#   docker build -t sglang-scr .
#   docker run --gpus all --ipc host -p 127.0.0.1:30000:30000 sglang-scr Qwen/Qwen3-4B-Instruct-2507
ARG SGLANG_TAG=v1.0.1
FROM lmsysorg/sglang:${SGLANG_TAG}

COPY . /opt/sglang-scr
WORKDIR /opt/sglang-scr
# Resolving SGLang's own requirements again would replace the image's torch and NCCL.
RUN python3 -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*(r for r in p['dependencies'] + p['optional-dependencies']['bench'] \
if not r.startswith('sglang')), sep='\n')" > /tmp/requirements.txt \
    && python3 -m pip install --no-cache-dir --requirement /tmp/requirements.txt \
    && python3 -m pip install --no-cache-dir --no-deps .

EXPOSE 30000
# SGLang's flags may follow; the first word may be the model.
ENTRYPOINT ["scr", "serve", "--scr-default-host", "0.0.0.0"]
