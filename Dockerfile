# Serves one model over OpenAI's protocol. "Container images" in docs/troubleshooting.md explains the arguments.
#
#   docker build -t my-server --build-arg MODEL=Qwen/Qwen3-8B --build-arg OPTIONS="--weights fp8" .
#   docker run --gpus all -p 8000:8000 -e DS_OPS_API_KEY -v models:/models my-server

# Its nvcc must have the major version of the CUDA that torch was built for.
ARG BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${BASE}

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# torch is most of the download, so it has a layer that a change to ds_ops leaves alone.
ARG TORCH=2.13.0
ENV PATH=/opt/venv/bin:$PATH
RUN python3 -m venv /opt/venv && pip install --no-cache-dir "torch==$TORCH"

COPY pyproject.toml setup.py README.md /src/
COPY csrc /src/csrc
COPY ds_ops /src/ds_ops
RUN pip install --no-cache-dir "/src[serve]"

RUN useradd --create-home --uid 10001 server && install -d -o server /models
USER server
WORKDIR /home/server

# This reads the model's config alone, and needs no GPU. The secret is the token for a gated model.
ARG MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
ARG OPTIONS=""
ARG ARCH=8.0,9.0
RUN --mount=type=secret,id=hf_token,uid=10001 \
    HF_TOKEN_PATH=/run/secrets/hf_token ds-ops build --for "$MODEL" --arch "$ARCH" $OPTIONS

# With this backend a container that was given no GPU fails, and does not serve slowly on the CPU.
ENV MODEL=$MODEL OPTIONS=$OPTIONS HF_HOME=/models DS_OPS_BACKEND=cuda
VOLUME /models
EXPOSE 8000
HEALTHCHECK --start-period=30m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health', timeout=10)"]
# exec lets SIGTERM reach the server, which then finishes its open requests.
ENTRYPOINT ["sh", "-c", "exec ds-ops serve \"$MODEL\" --host 0.0.0.0 $OPTIONS \"$@\"", "sh"]
