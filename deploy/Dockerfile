# In the repository's root:
#   docker build -f deploy/Dockerfile -t vlplat:cuda .
#   docker build -f deploy/Dockerfile -t vlplat:cpu --build-arg TORCH=cpu .
#
# TORCH is cuda (the usual torch), cpu, or another of uv's --torch-backend values, like cu126 for an older
# driver. torch brings CUDA's libraries and the host its driver, so both images have the same base.
ARG BASE=debian:trixie-slim

FROM ${BASE} AS base
# python3-venv also builds the environments of the remote-code and vllm backends.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl libgomp1 python3 python3-venv \
    && rm -rf /var/lib/apt/lists/*


FROM base AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/vlplat/bin:$PATH VIRTUAL_ENV=/opt/vlplat UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_SYSTEM_CERTS=1
RUN python3 -m venv /opt/vlplat && pip install --no-cache-dir uv
WORKDIR /src

# The dependencies first, so that a change of the code does not download torch again.
ARG TORCH=cuda
# Further requirements, like "xllamacpp modelscope-hub".
ARG PACKAGES=
COPY pyproject.toml .
RUN if [ "$TORCH" != cuda ]; then export UV_TORCH_BACKEND="$TORCH"; fi \
    && uv pip install --requirement pyproject.toml $PACKAGES

# An installation goes on without the CPU kernels if they do not compile. An image should not.
COPY . .
RUN python vlplat/backends/native/cpu/build.py && uv build --wheel --out-dir /wheel


FROM base
ARG TORCH=cuda
# Triton builds a small C extension when a model first runs on a GPU.
RUN if [ "$TORCH" != cpu ]; then \
        apt-get update \
        && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
        && rm -rf /var/lib/apt/lists/*; \
    fi
RUN useradd --uid 10001 --user-group --home-dir /data vlplat \
    && install --directory --owner vlplat --group vlplat /data /data/hub
COPY --from=build /opt/vlplat /opt/vlplat
RUN --mount=type=bind,from=build,source=/wheel,target=/wheel \
    /opt/vlplat/bin/pip install --no-cache-dir --no-deps --no-index /wheel/*.whl

# All that it writes is under /data and /tmp. HOME holds Triton's cache.
ENV PATH=/opt/vlplat/bin:$PATH HOME=/data VLPLAT_HOME=/data/vlplat HF_HOME=/data/hub
# `utility` is NVML, which finds the GPUs.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 9997

# It sends no key, so it need not verify a certificate. `serve MODEL` answers once its model has loaded.
HEALTHCHECK --interval=10s --timeout=10s --start-period=1h \
    CMD curl --silent --fail --noproxy '*' http://127.0.0.1:9997/health \
    || curl --silent --fail --noproxy '*' --insecure https://127.0.0.1:9997/health

# It needs no init: as the first process, vlplat reaps orphans and passes signals on.
ENTRYPOINT ["vlplat"]
CMD ["serve", "--host", "0.0.0.0"]
