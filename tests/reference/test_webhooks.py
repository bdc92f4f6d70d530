"""Every connection goes to a server of the test's own, and no name is looked up."""

import ssl
import subprocess
from contextlib import ExitStack
from datetime import timedelta
from ipaddress import ip_network
from threading import Event

import pytest
from standardwebhooks.webhooks import Webhook

from guestcraft import webhook_client, webhooks
from guestcraft.settings import PRIVATE_NETWORKS
from tests.reference.web import serve
from tests.support.servers import require_program


class Receiver:
    def __init__(self, servers, status=200, headers=(), tls=None):
        self.status, self.headers, self.requests = status, headers, []
        self.port = servers.enter_context(serve(self.answer, tls))
        self.url = f"http://127.0.0.1:{self.port}/hook"

    def answer(self, request):
        self.requests.append(request)
        return self.status, {}, self.headers

    def subjects(self, secret):
        """What it was told of. It raises if a signature is wrong."""
        events = (Webhook(secret).verify(sent.body, sent.headers) for sent in self.requests)
        return sorted(event["data"]["id"] for event in events)


@pytest.fixture
def servers(unconfigured, monkeypatch):
    monkeypatch.setenv(PRIVATE_NETWORKS, "127.0.0.1")
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def lookups(monkeypatch):
    """Every name resolves to loopback. Lists the names that were asked for."""
    asked = []

    async def resolve(host):
        asked.append(host)
        return ["127.0.0.1"]

    monkeypatch.setattr(webhook_client, "resolve", resolve)
    return asked


async def publish(hotel, *subjects):
    async with hotel.transaction() as conn:
        for subject in subjects or ["book_1"]:
            await webhooks.publish(conn, hotel.id, "booking.new", subject)
    report = await hotel.run()
    assert report.completed and not (report.dead or report.retried)


async def pass_time(hotel, **amount):
    for table, column in (
        ("webhook_delivery", "due_at"),
        ("webhook_endpoint", "resting_until"),
        ("workspace", "webhooks_due_at"),
    ):
        statement = f"update guestcraft.{table} set {column} = {column} - $1::interval"
        await hotel.sql(statement, timedelta(**amount))
    return await hotel.run(webhooks.DispatchWebhooks())


async def results(hotel):
    return await hotel.column("webhook_delivery", "result")


async def test_each_endpoint_gets_its_own_workspaces_events_once_and_signed(two_hotels, servers):
    hotel, rival = two_hotels
    first, second, other = (Receiver(servers) for _ in range(3))
    secrets = [await hotel.add_endpoint(first.url), await hotel.add_endpoint(f" {second.url}\n")]
    other_secret = await rival.add_endpoint(other.url)
    subjects = [f"book_{n:02}" for n in range(webhooks.BATCH + 5)]
    await publish(hotel, *subjects)
    await publish(rival, "book_other")
    await pass_time(hotel, days=1)

    assert first.subjects(secrets[0]) == second.subjects(secrets[1]) == subjects
    assert other.subjects(other_secret) == ["book_other"]


async def test_the_dispatch_repeats_a_failed_delivery_when_due_with_the_same_id(hotel, servers):
    broken, healthy = Receiver(servers, 500), Receiver(servers)
    for receiver in (broken, healthy):
        await hotel.add_endpoint(receiver.url)
    await publish(hotel)
    assert await results(hotel) == ["200", "500"]
    assert (await pass_time(hotel, seconds=0)).completed == 1  # the dispatch alone

    broken.status = 200
    await pass_time(hotel, minutes=2)
    assert await results(hotel) == ["200", "200"]
    [event_id] = await hotel.column("webhook_event", "id")
    assert [sent.headers["webhook-id"] for sent in broken.requests] == [event_id] * 2
    assert len(healthy.requests) == 1


@pytest.mark.parametrize(("status", "tries"), [(410, 1), (500, len(webhooks.GAPS) + 1)])
async def test_an_endpoint_that_is_gone_or_keeps_failing_is_disabled(hotel, servers, status, tries):
    receiver = Receiver(servers, status)
    await hotel.add_endpoint(receiver.url)
    await publish(hotel)
    for _ in range(tries):
        await pass_time(hotel, days=2)
    await publish(hotel)
    assert len(receiver.requests) == tries
    assert await hotel.column("webhook_endpoint", "enabled") == [False]


async def test_retry_after_holds_back_new_events_too(hotel, servers):
    receiver = Receiver(servers, 429, {"retry-after": "3600"})
    secret = await hotel.add_endpoint(receiver.url)
    await publish(hotel, "book_1")
    receiver.status = 200
    await publish(hotel, "book_2")
    await pass_time(hotel, minutes=30)
    assert receiver.subjects(secret) == ["book_1"]
    await pass_time(hotel, minutes=31)
    assert receiver.subjects(secret) == ["book_1", "book_1", "book_2"]


async def test_a_redirect_is_a_failure_and_is_not_followed(hotel, servers):
    elsewhere = Receiver(servers)
    await hotel.add_endpoint(Receiver(servers, 307, {"location": elsewhere.url}).url)
    await publish(hotel)
    assert (await results(hotel), elsewhere.requests) == (["307"], [])
    assert await hotel.column("webhook_delivery", "due_at is not null") == [True]


async def test_a_private_address_is_refused_by_default(hotel, servers, lookups, monkeypatch):
    monkeypatch.delenv(PRIVATE_NETWORKS)
    receiver = Receiver(servers)
    await hotel.add_endpoint(receiver.url)
    await hotel.add_endpoint(f"http://localhost:{receiver.port}/hook")
    await publish(hotel)
    assert (await results(hotel), receiver.requests) == (["private_address"] * 2, [])


async def test_it_connects_to_the_checked_address_and_verifies_the_name(
    hotel, servers, lookups, monkeypatch, tmp_path
):
    require_program("openssl", "Install your system's openssl package.")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "-x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=hooks"
    names = ["-addext", "subjectAltName=DNS:hooks.localhost"]
    command = ["openssl", "req", *options.split(), *names, "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    receiver = Receiver(servers, tls=tls)
    for name in ("hooks", "other"):
        await hotel.add_endpoint(f"https://{name}.localhost:{receiver.port}/hook?token=1")

    connected = []
    post = webhook_client.httpx.AsyncHTTPTransport.handle_async_request

    async def noting(transport, request):
        connected.append(request.url.host)
        return await post(transport, request)

    monkeypatch.setattr(webhook_client.httpx.AsyncHTTPTransport, "handle_async_request", noting)
    await publish(hotel)

    assert await results(hotel) == ["200", "unreachable"]
    assert sorted(lookups) == ["hooks.localhost", "other.localhost"]
    assert connected == ["127.0.0.1"] * 2
    [sent] = receiver.requests
    assert sent.headers["host"] == f"hooks.localhost:{receiver.port}"
    assert (sent.headers["connection"], sent.query) == ("close", {"token": "1"})


async def test_neither_a_cookie_nor_a_proxy_variable_is_used(hotel, servers, monkeypatch):
    monkeypatch.setattr(webhooks, "BATCH", 1)  # one after the other, on one client
    receiver, proxy = Receiver(servers, headers={"set-cookie": "session=1"}), Receiver(servers)
    for name, value in (("http_proxy", proxy.url), ("no_proxy", ""), ("NO_PROXY", "")):
        monkeypatch.setenv(name, value)
    await hotel.add_endpoint(receiver.url)
    await publish(hotel, "book_1", "book_2")
    assert [sent.headers.get("cookie") for sent in receiver.requests] == [None, None]
    assert proxy.requests == []


async def test_a_silent_endpoint_times_out_without_failing_the_job(hotel, servers, monkeypatch):
    monkeypatch.setattr(webhook_client, "TIMEOUT", 0.1)
    done = Event()
    port = servers.enter_context(serve(lambda request: done.wait() and (200, {})))
    servers.callback(done.set)
    await hotel.add_endpoint(f"http://127.0.0.1:{port}/hook")
    await publish(hotel)
    assert await results(hotel) == ["timed_out"]


async def test_malformed_endpoints_do_not_hold_up_a_sound_one(hotel, servers):
    receiver = Receiver(servers)
    endings = ("x/hook", "99999/hook", "/ho\nok")
    malformed = ["", receiver.url.removeprefix("http://"), receiver.url.replace("http", "ftp")]
    malformed += [f"http://127.0.0.1:{receiver.port}{ending}" for ending in endings]
    for url in [*malformed, receiver.url]:
        await hotel.add_endpoint(url)
    await hotel.add_endpoint(receiver.url, secret="whsec_")
    await publish(hotel)
    assert await results(hotel) == ["200", *["invalid_endpoint"] * 7]


def test_only_public_addresses_are_allowed():
    public = "1.1.1.1 172.32.0.1 2606:4700::1111 ::ffff:1.1.1.1"
    private = """
        0.0.0.0 127.0.0.1 10.0.0.1 172.16.0.1 192.168.0.1 100.64.0.1 169.254.0.1 192.0.0.192
        168.63.129.16 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
        :: ::1 fe80::1%1 fd00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1
        2002:a00:1:: 2001::1
    """
    addresses = public.split() + private.split()
    assert list(filter(webhook_client.is_allowed, addresses)) == public.split()


def test_a_configured_network_allows_its_own_addresses_and_no_others():
    networks = [ip_network("10.1.0.0/16")]
    addresses = ("10.1.2.3", "::ffff:10.1.2.3", "10.2.0.1", "::1")
    allowed = [webhook_client.is_allowed(address, networks) for address in addresses]
    assert allowed == [True, True, False, False]
