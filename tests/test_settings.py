import json
import logging
from datetime import timedelta

import pytest
import structlog

from pgdrain.errors import ConfigurationError
from pgdrain.logs import configure_logging
from pgdrain.settings import Settings, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("30", 30),
        ("0", 0),
        (" 30S\n", 30),
        (".5", 0.5),
        ("500ms", 0.5),
        ("5m", 300),
        ("5 min", 300),
        ("1.5h", 5400),
        ("1h 30m", 5400),
        ("1 day", 86400),
        ("2w", 14 * 86400),
    ],
)
def test_durations_are_read_as_people_type_them(text, seconds):
    assert parse_duration(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize("text", ["", "soon", "-5s", "1,5s", "1h30", "nan", "3 months", "9" * 400])
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(ConfigurationError, match="such as 500ms"):
        parse_duration(text)


def test_the_workers_own_url_comes_first_and_blank_ones_do_not_count():
    environ = {"PGDRAIN_DATABASE_URL": "own", "DATABASE_URL": "host", "POSTGRES_URL": "vercel"}
    for name, url in list(environ.items()):
        assert Settings.from_env(environ).require_database_url() == url
        environ[name] = " "
    with pytest.raises(ConfigurationError, match="Set DATABASE_URL"):
        Settings.from_env(environ).require_database_url()


def test_polling_is_off_on_vercel_unless_asked_for():
    assert Settings.from_env({}).poll
    assert not Settings.from_env({"VERCEL": "1"}).poll
    assert Settings.from_env({"VERCEL": "1", "PGDRAIN_POLL": "On"}).poll


def test_worker_options_are_those_that_are_set_and_overrides_win():
    environ = {"PGDRAIN_CONCURRENCY": "bad", "PGDRAIN_POLL_INTERVAL": '"250ms"\r'}
    settings = Settings.from_env(environ, concurrency=3, poll_interval=None)
    assert settings.worker_options() == {
        "concurrency": 3,
        "poll_interval": timedelta(milliseconds=250),
    }


@pytest.mark.parametrize("name", ["CONCURRENCY", "POLL", "DRAIN_BUDGET", "LOG_FORMAT"])
def test_a_bad_value_names_its_variable_and_is_not_shown(name):
    with pytest.raises(ConfigurationError, match=f"PGDRAIN_{name} is not valid. Expected") as error:
        Settings.from_env({f"PGDRAIN_{name}": "s3cret"})
    assert "s3cret" not in str(error.value)


def test_secrets_stay_out_of_the_repr():
    names = ("DATABASE_URL", "CRON_SECRET", "PGDRAIN_MIGRATION_URL", "PGDRAIN_METRICS_TOKEN")
    settings = Settings.from_env(dict.fromkeys((*names, "PGDRAIN_DASHBOARD_TOKEN"), "s3cret\n"))
    assert settings.cron_secret == settings.dashboard_token == "s3cret"
    assert "s3cret" not in repr(settings)


def test_logs_are_json_lines_when_not_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    before = structlog.get_config().copy()
    try:
        configure_logging()
        structlog.get_logger().debug("hidden")
        structlog.get_logger().info("job.dead", job_id=7)
        logging.getLogger("uvicorn.error").warning("from %s", "uvicorn")
    finally:
        structlog.configure(**before)
    ours, theirs = map(json.loads, capsys.readouterr().err.splitlines())
    assert (ours["event"], ours["job_id"], ours["level"]) == ("job.dead", 7, "info")
    assert theirs["event"] == "from uvicorn"
