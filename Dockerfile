# docker build --target cpu --tag trackyard:0.1.0 .
# docker build --target cuda --tag trackyard:0.1.0-cuda .

# The builder's C library must be no newer than those of the other two.
ARG RUST_IMAGE=rust:1.95-bookworm
ARG CPU_IMAGE=debian:bookworm-slim
# It must have NVRTC, and NCCL for `--sync nccl`. The driver comes from the host, and must be for
# the image's version of CUDA or a later one.
ARG CUDA_IMAGE=nvidia/cuda:12.8.1-runtime-ubuntu24.04

FROM ${RUST_IMAGE} AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential libprotobuf-dev protobuf-compiler
WORKDIR /src
COPY . .
RUN cargo install --locked --path . --root /out && rm -r target

FROM ${CPU_IMAGE} AS cpu
# etcd is for the chart and the Compose file, which so need no second image.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates etcd-server \
    && rm -r /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /cache /tls
COPY --from=build /out/bin/trackyard /usr/local/bin/
ENV HOME=/cache XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface TRACKYARD_HOST=0.0.0.0
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["trackyard"]
CMD ["serve"]

FROM ${CUDA_IMAGE} AS cuda
# The binary looks for NCCL as libnccl.so, a name that only its development package has.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -r /var/lib/apt/lists/* \
    && nccl=$(ldconfig -p | sed -n 's/.*libnccl\.so\.2 .*=> //p') \
    && if [ -n "$nccl" ]; then ln -sf libnccl.so.2 "${nccl%.2}" && ldconfig; fi \
    && install -d -o 10001 -g 10001 /cache /tls
COPY --from=build /out/bin/trackyard /usr/local/bin/
ENV HOME=/cache XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface TRACKYARD_HOST=0.0.0.0
ENV TRACKYARD_DEVICE=cuda
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["trackyard"]
CMD ["serve"]

# What is built without --target.
FROM cpu
