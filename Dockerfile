# Any Linux image with Python 3.11 or later and its venv module will do.
ARG HCOMM_BASE=python:3.13-slim
# The image that compiles hcomm. It must have the same Python at the same path, and no newer C library.
ARG HCOMM_BUILD_BASE=${HCOMM_BASE}

FROM ${HCOMM_BUILD_BASE} AS build
# Where there is no apt-get, the build of hcomm says what is missing.
RUN missing=$(command -v gcc > /dev/null || echo gcc libc6-dev; \
        test -e "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" || echo python3-dev) \
    && if [ -n "$missing" ] && command -v apt-get; then \
        apt-get update && apt-get install --yes --no-install-recommends $missing; \
    fi
# Set this to build/wheels to install from that directory, with no package index.
ARG HCOMM_WHEELS
COPY . /src
RUN python3 -m venv /opt/hcomm \
    && /opt/hcomm/bin/pip install --no-cache-dir --disable-pip-version-check \
        ${HCOMM_WHEELS:+--no-index --find-links /src/$HCOMM_WHEELS} /src \
    && cp -r /src/examples /opt/hcomm \
    && chmod -R a+rX /opt/hcomm/examples

FROM ${HCOMM_BASE}
# A new volume takes its owner from the directory that it is mounted on.
RUN install -d -o 10001 -g 10001 -m 700 /run/hcomm /run/hcomm-token
ENV PATH=/opt/hcomm/bin:$PATH PYTHONUNBUFFERED=1
USER 10001:10001
HEALTHCHECK --timeout=20s CMD ["hcomm", "health", "--daemon", "unix:/run/hcomm/rank.sock"]
CMD ["hcomm", "daemon", "--socket", "/run/hcomm/rank.sock"]
COPY --from=build /opt/hcomm /opt/hcomm
