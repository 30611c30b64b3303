# From the repository's root: docker build -f k8s/Dockerfile -t dovetail:0.2.0 .
FROM python:3.11-slim-bookworm

# KubeRay's readiness probe runs wget. Triton compiles a C launcher at run time, against the
# Python headers that this base image has.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

# The default torch is a CUDA build, which serves both overlays. For a smaller, CPU-only image,
# give the address of PyTorch's CPU index.
ARG TORCH_INDEX=
RUN --mount=source=constraints.txt,target=/constraints.txt \
    pip install --no-cache-dir --constraint /constraints.txt \
    ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch

RUN --mount=target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt /source

RUN useradd --create-home --uid 1000 --user-group dovetail \
    && install -d -o dovetail -g dovetail /cache
USER 1000:1000
WORKDIR /home/dovetail

# Weights, compiled kernels and tuned tiles go to /cache. Some clusters mount the GPU driver in
# /usr/local/nvidia.
ENV HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    DOVETAIL_TUNING_DIR=/cache/tuning \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# KubeRay replaces this command. Alone, the image serves the model that DOVETAIL_MODEL names,
# on all interfaces, and so only with a key.
EXPOSE 8000
CMD ["sh", "-c", ": ${DOVETAIL_API_KEY:?set it to the key that clients must send}; exec dovetail serve --host 0.0.0.0"]
