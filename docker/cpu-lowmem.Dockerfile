ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim@sha256:abd67ffcfa541b485a3dff59865ab629aa048a6c613e639d36e7456b0b229241

# Empty, unless a folder of wheels takes its place: --build-context wheels=FOLDER
FROM scratch AS wheels


FROM ${BASE_IMAGE} AS python
# tcmalloc holds far less freed memory than glibc's allocator.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libtcmalloc-minimal4 python3 \
    && rm -rf /var/lib/apt/lists/* /var/log/apt /var/log/*.log /var/cache/ldconfig/aux-cache


FROM python AS packages
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip
# The CPU build of torch has a page of its own. Its hash is in the lock, wherever it comes from.
ARG TORCH_WHEELS=https://download.pytorch.org/whl/cpu/torch/
# Makes the bytecode the same from build to build.
ARG SOURCE_DATE_EPOCH=0
COPY docker/cpu-lowmem.lock /tmp/requirements.txt
# The secret is an optional bundle of certificates, for builds behind a private CA.
RUN --mount=type=bind,from=wheels,target=/wheels \
    --mount=type=secret,id=ca-bundle \
    if [ -s /run/secrets/ca-bundle ]; then export PIP_CERT=/run/secrets/ca-bundle; fi \
    && python3 -m venv --without-pip /opt/venv \
    && python3 -m pip --python /opt/venv/bin/python install --no-cache-dir --no-deps \
        --require-hashes --only-binary :all: --find-links "${TORCH_WHEELS}" \
        --requirement /tmp/requirements.txt \
    && site=/opt/venv/lib/python3.11/site-packages \
    && rm -rf "$site/torch/test" "$site/torch/include" "$site/pyarrow/include" "$site/pandas/tests" \
    && echo /opt/trainer/src > "$site/trainer.pth"


FROM python AS source
COPY configs /opt/trainer/configs
COPY src /opt/trainer/src
COPY LICENSE /opt/trainer/
COPY entrypoints/cpu-lowmem.sh /opt/trainer/bin/trainer
# Compiled here because the root may be read-only, and opened up because the user may be anyone.
RUN python3 -m compileall -q --invalidation-mode checked-hash /opt/trainer/src \
    && chmod -R a+rX /opt/trainer && chmod a+x /opt/trainer/bin/trainer
# podman reuses a cached LABEL or ENV although its argument has changed, unless a layer has too.
ARG COMMIT=unknown
RUN echo "${COMMIT}" > /opt/trainer/COMMIT && chmod a+r /opt/trainer/COMMIT


FROM python
RUN mkdir /data && mkdir --mode 1777 /output /cache
COPY --from=packages /opt/venv /opt/venv
# Last, so that a change to our code rebuilds and ships only this small layer.
COPY --from=source /opt/trainer /opt/trainer

ARG VERSION=unknown
ARG COMMIT=unknown
LABEL org.opencontainers.image.title="trainer:cpu-lowmem" \
      org.opencontainers.image.description="Trains language models reproducibly on a CPU" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.version="${VERSION}" \
      org.opencontainers.image.revision="${COMMIT}"
ENV PATH=/opt/trainer/bin:/opt/venv/bin:/usr/local/bin:/usr/bin:/bin \
    LANG=C.UTF-8 \
    TRAINER_IMAGE=cpu-lowmem \
    TRAINER_COMMIT=${COMMIT}
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
ENTRYPOINT ["/opt/trainer/bin/trainer"]
CMD []
