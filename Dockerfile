# Two targets: `cpu` (the default) and `cuda`. BASE_IMAGE can be any glibc image that has
# Python 3.11 or later as `python3`, with venv.
ARG BASE_IMAGE=python:3.11.14-slim-bookworm

FROM ${BASE_IMAGE} AS builder
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_CONSTRAINT=/src/constraints.txt
WORKDIR /src
RUN python3 -m venv /opt/demur
ENV PATH=/opt/demur/bin:$PATH
COPY pyproject.toml constraints.txt docker/requirements.py ./

# The dependencies have stages of their own, so that a change to the code does not fetch them again.
FROM builder AS cpu-dependencies
RUN python requirements.py cpu > requirements.txt && pip install --requirement requirements.txt

FROM builder AS cuda-dependencies
RUN python requirements.py cuda > requirements.txt && pip install --requirement requirements.txt

FROM builder AS code
COPY README.md LICENSE ./
COPY demur demur
COPY install install
COPY models models
COPY service service
COPY training training
RUN pip install --no-deps .

FROM ${BASE_IMAGE} AS runtime
ENV PATH=/opt/demur/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    DEMUR_MODEL=/model \
    DEMUR_HOST=0.0.0.0 \
    DEMUR_PORT=8000
RUN install -d -o 10001 -g 10001 /captures /record
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["python", "/opt/healthcheck.py"]
ENTRYPOINT ["demur"]
CMD ["serve"]
COPY --chown=10001:10001 docker/healthcheck.py /opt/

FROM runtime AS cuda
# GKE mounts the driver's libraries there, and leaves it to the image to find them.
ENV DEMUR_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=cuda-dependencies /opt/demur /opt/demur
COPY --from=code /opt/demur /opt/demur
COPY --chown=10001:10001 models/mnist /model

FROM runtime AS cpu
ENV DEMUR_DEVICE=cpu
COPY --from=cpu-dependencies /opt/demur /opt/demur
COPY --from=code /opt/demur /opt/demur
COPY --chown=10001:10001 models/mnist /model
