# docs/docker.md gives the build command.
# torch's wheels bring CUDA 13.0 with them, so the base needs none. The host needs NVIDIA driver 580 or newer.
FROM debian:bookworm-slim

# Triton, and hence torch.compile, needs a C compiler and Python.h.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates gcc git libc6-dev python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --uid 1000 --home-dir /tmp --no-create-home robust
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /app

# The large downloads have a separate layer, which stays cached when the code changes.
COPY constraints.txt ./
RUN pip install --constraint constraints.txt torch torchvision

COPY LICENSE README.md pyproject.toml params.yaml dvc.yaml .dvcignore ./
COPY .dvc/config .dvc/config
COPY benchmarks benchmarks
COPY reproduce reproduce
COPY robustcore robustcore
COPY robustmethods robustmethods
COPY sourcefree sourcefree
COPY ucat ucat
# Any user may write DVC's own files. Its cache lies in the work volume, so that hard links reach it.
RUN pip install --constraint constraints.txt --editable '.[onnx]' \
    && printf '[core]\nno_scm = true\n[cache]\ndir = ../work/dvc-cache\n' > .dvc/config.local \
    && mkdir work /data \
    && chmod -R a+rX /app \
    && chmod a+rwx /app .dvc work

# The image has no repository. --version and the records name the build argument, or else the context's HEAD, of which
# .dockerignore admits only the refs. The pattern matches nothing in a context without .git.
COPY LICENSE .gi[t] /tmp/git/
RUN mkdir -p /tmp/git/objects /tmp/git/refs \
    && (git --git-dir=/tmp/git rev-parse --verify --quiet HEAD || true) | cut -c1-7 > COMMIT \
    && rm -r /tmp/git
ARG REPRODUCE_COMMIT
ENV REPRODUCE_COMMIT=$REPRODUCE_COMMIT

# An arbitrary --user has no name or home directory in the image, and torch needs both.
ENV HOME=/tmp USER=robust \
    HF_HOME=/app/work/huggingface REPRODUCE_CACHE=/app/work/costs REPRODUCE_DATA=/data \
    NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
VOLUME ["/data", "/app/work"]
ENTRYPOINT ["reproduce"]
CMD ["--help"]
