# The reference service on one machine: docker compose up --build
# The database is not published. Beyond a trial, set the four passwords in .env (letters and digits).
services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-postgres}
    configs:
      - source: roles
        target: /docker-entrypoint-initdb.d/roles.sql
    volumes:
      - data:/var/lib/postgresql
    healthcheck:
      # Over TCP, because the server that runs the scripts above listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1]
      interval: 1s
      retries: 60
    restart: unless-stopped

  migrate:
    build: .
    command: [sh, -c, python -m guestcraft.schema && pgdrain migrate guestcraft:service]
    environment:
      PGDRAIN_MIGRATION_URL: postgresql://owner:${OWNER_PASSWORD:-owner}@postgres/guestcraft
      PGDRAIN_APP_ROLE: app
      PGDRAIN_WORKER_ROLE: worker
    healthcheck:
      disable: true
    depends_on:
      postgres:
        condition: service_healthy

  worker:
    build: .
    environment:
      PGDRAIN_DATABASE_URL: postgresql://worker:${WORKER_PASSWORD:-worker}@postgres/guestcraft
      # Each of these routes stays closed until its secret is set.
      CRON_SECRET: ${CRON_SECRET:-}
      PGDRAIN_DASHBOARD_TOKEN: ${PGDRAIN_DASHBOARD_TOKEN:-}
      PGDRAIN_METRICS_TOKEN: ${PGDRAIN_METRICS_TOKEN:-}
    ports:
      - 127.0.0.1:8000:8000
    # Longer than PGDRAIN_STOP_TIMEOUT, so that a stop is never cut short.
    stop_grace_period: 30s
    restart: unless-stopped
    depends_on:
      migrate:
        condition: service_completed_successfully

configs:
  roles:
    content: |
      create role owner login password '${OWNER_PASSWORD:-owner}';
      create role app login password '${APP_PASSWORD:-app}';
      create role worker login password '${WORKER_PASSWORD:-worker}';
      create database guestcraft owner owner;

volumes:
  data:
