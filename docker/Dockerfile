# Build from the repository's root: docker build -f docker/Dockerfile -t umbel .
# The base needs python3, 3.11 or later, with venv, and useradd.
ARG BASE_IMAGE=python:3.11-slim

# Empty, unless it is replaced with: --build-context wheels=FOLDER
FROM scratch AS wheels

# The lists alone, so that another edit of pyproject.toml does not install torch again.
FROM ${BASE_IMAGE} AS requirements
COPY pyproject.toml /
RUN python3 -c "import tomllib; \
file = tomllib.load(open('/pyproject.toml', 'rb')); \
print(*file['project']['dependencies'], *file['build-system']['requires'], sep='\n')" \
    > /requirements.txt

FROM ${BASE_IMAGE}
ENV PATH=/opt/umbel/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1
RUN useradd --uid 10001 --user-group --create-home umbel \
    && install -d -o umbel -g umbel /certs /runs /state \
    && python3 -m venv /opt/umbel

# One of PyTorch's builds: cpu, or a CUDA version such as cu130.
ARG TORCH=cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/${TORCH}
COPY --from=requirements /requirements.txt /opt/umbel/
RUN --mount=type=bind,from=wheels,target=/wheels \
    set -e; \
    if ls /wheels/*.whl >/dev/null 2>&1; then \
        pip install --no-index --find-links /wheels -r /opt/umbel/requirements.txt; \
    else \
        grep '^torch' /opt/umbel/requirements.txt | xargs pip install --index-url "$TORCH_INDEX"; \
        pip install -r /opt/umbel/requirements.txt; \
    fi; \
    case "$TORCH" in cu*) \
        python -c "import sys, torch; torch.version.cuda or sys.exit('this torch has no CUDA')";; \
    esac

COPY . /usr/src/umbel
RUN pip install --no-index --no-deps --no-build-isolation /usr/src/umbel

# By number, so that Kubernetes can see that it is not root.
USER 10001:10001
WORKDIR /home/umbel
CMD ["umbel", "--help"]
