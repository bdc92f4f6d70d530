FROM python:3.13-slim AS build
WORKDIR /src
COPY pyproject.toml constraints.txt LICENSE README.md ./
COPY sql sql
COPY alembic alembic
COPY app app
# The versions are pinned in constraints.txt.
# hadolint ignore=DL3013
RUN python -m venv --without-pip /opt/venv \
    && python -m pip --python /opt/venv install --no-cache-dir -c constraints.txt ".[guestcraft]"

FROM python:3.13-slim
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PORT=8000
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=30s \
    CMD ["python", "-c", "import os, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(f'http://127.0.0.1:{os.environ[\"PORT\"]}/readyz', timeout=8)"]
# No shell stands in between, so SIGTERM reaches the worker and running jobs can finish.
CMD ["pgdrain", "serve", "guestcraft:service", "--host", "0.0.0.0"]
