# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t sparkdl:cpu .
#   docker build -f docker/Dockerfile --target gpu -t sparkdl:gpu .
ARG BASE=python:3.11-slim-bookworm
FROM $BASE AS base
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jre-headless procps tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 spark
COPY docker/node docker/list-gpus /usr/local/bin/
# Kubernetes runs this before it ends a pod, if spark.decommission.enabled is set.
COPY docker/decommission /opt/decom.sh
COPY requirements/run.txt /opt/requirements.txt
WORKDIR /home/spark
ENV PYSPARK_PYTHON=/usr/local/bin/python
# tini passes signals on, and collects the processes that a killed Python worker leaves behind.
ENTRYPOINT ["tini", "-s", "--", "node"]

# The CUDA build of torch brings its own CUDA libraries, and needs only the host's driver.
FROM base AS gpu
RUN pip install --no-cache-dir --requirement /opt/requirements.txt
COPY . /opt/sparkdl
RUN pip install --no-cache-dir --no-deps /opt/sparkdl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX" "$(grep ^torch== /opt/requirements.txt)" \
    && pip install --no-cache-dir --requirement /opt/requirements.txt
COPY . /opt/sparkdl
RUN pip install --no-cache-dir --no-deps /opt/sparkdl
USER 1000
