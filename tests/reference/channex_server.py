"""A local Channex, written from its documentation."""

import json
import re
from datetime import UTC, datetime, timedelta
from itertools import count
from threading import Event
from uuid import uuid4

API_KEY = "test-key"
CARD = {"card_number": "411111******1111", "cardholder_name": "CARD HOLDER", "cvv": "***"}
_SUCCESS = {"message": "Success"}
_CODES = {
    401: "unauthorized",
    403: "forbidden",
    404: "resource_not_found",
    429: "http_too_many_requests",
}


def refusal(status):
    return status, {"errors": {"code": _CODES.get(status, "error"), "title": "Refused"}}


class ChannexServer:
    def __init__(self):
        self.calls = []
        self.availability = {}
        self.unknown_room_types = set()
        self.feed = []
        self.threads, self.messages = [], {}
        self.filters = True
        self.refuse = {}
        """The end of a path, and the status to answer it with."""
        self.hold = None
        """The end of a path whose calls set `held`, wait for `release`, and so take effect late."""
        self.held, self.release = Event(), Event()
        self._ticks, self._began = count(), datetime.now(UTC).replace(tzinfo=None)

    def _now(self, days_ago=0):
        at = self._began + timedelta(days=-days_ago, seconds=next(self._ticks))
        return at.isoformat(timespec="microseconds")

    def book(self, hotel, **changes):
        revision_id = str(uuid4())
        attributes = {
            "id": revision_id,
            "booking_id": str(uuid4()),
            "property_id": str(hotel.channex_id),
            "ota_name": "BookingCom",
            "status": "new",
            "arrival_date": "2099-05-01",
            "departure_date": "2099-05-03",
            "inserted_at": self._now(),
            "customer": {"name": "Guest", "surname": "1", "mail": "guest1@example.com"},
            "guarantee": CARD,
            "notes": f"Card {CARD['card_number']}",
            "raw_message": json.dumps(CARD),
        } | changes
        self.feed.append({"type": "booking_revision", "id": revision_id, "attributes": attributes})
        return attributes

    def open_thread(self, hotel, booking_id=None):
        links = {"property": str(hotel.channex_id), "booking": booking_id}
        thread = {
            "type": "message_thread",
            "id": str(uuid4()),
            "attributes": {"message_count": 0, "inserted_at": self._now()},
            "relationships": {name: {"data": {"id": id}} for name, id in links.items() if id},
        }
        self.threads.insert(0, thread)
        self.messages[thread["id"]] = []
        return thread

    def write(self, thread, text, days_ago=0):
        attributes = {"message": text, "sender": "guest", "inserted_at": self._now(days_ago)}
        message = {"type": "message", "id": str(uuid4()), "attributes": attributes}
        self.messages[thread["id"]].insert(0, message)
        thread["attributes"]["message_count"] += 1

    def calls_to(self, ending):
        return [call for call in self.calls if call.path.endswith(ending)]

    def answer(self, request):
        self.calls.append(request)
        if request.headers.get("user-api-key") != API_KEY:
            return refusal(401)
        for ending, status in self.refuse.items():
            if request.path.endswith(ending):
                return refusal(status)
        if self.hold and request.path.endswith(self.hold) and not self.held.is_set():
            self.held.set()
            self.release.wait()
        for route, method in (
            ("POST /availability", self._push),
            ("GET /booking_revisions/feed", self._feed),
            ("POST /booking_revisions/(.+)/ack", self._acknowledge),
            ("GET /message_threads", self._threads),
            ("GET /message_threads/(.+)/messages", self._messages),
        ):
            pattern = route.replace(" ", " /api/v1")
            if match := re.fullmatch(pattern, f"{request.method} {request.path}"):
                return method(request, *match.groups())
        return refusal(404)

    def _push(self, request):
        warnings = []
        for entry in json.loads(request.body)["values"]:
            if entry["room_type_id"] in self.unknown_room_types:
                warnings.append(entry | {"warning": {"room_type_id": ["is not found"]}})
            else:
                key = entry["property_id"], entry["room_type_id"], entry["date"]
                self.availability[key] = entry["availability"]
        tasks = [{"id": str(uuid4()), "type": "task"}]
        return 200, {"data": tasks, "meta": _SUCCESS | {"warnings": warnings}}

    def _feed(self, request):
        items = sorted(
            self.feed,
            key=lambda item: item["attributes"]["inserted_at"],
            reverse=request.query.get("order[inserted_at]") != "asc",
        )
        return self._list(request, items, lambda item: item["attributes"]["property_id"])

    def _acknowledge(self, request, revision_id):
        for item in list(self.feed):
            if item["id"] == revision_id:
                self.feed.remove(item)
                return 200, {"meta": _SUCCESS}
        return refusal(404)

    def _threads(self, request):
        return self._list(
            request, self.threads, lambda item: item["relationships"]["property"]["data"]["id"]
        )

    def _messages(self, request, thread_id):
        return self._list(request, self.messages[thread_id])

    def _list(self, request, items, property_of=None):
        if self.filters and (wanted := request.query.get("filter[property_id]")):
            items = [item for item in items if property_of(item) == wanted]
        page = int(request.query.get("pagination[page]", 1))
        limit = min(int(request.query.get("pagination[limit]", 10)), 100)
        meta = {"page": page, "limit": limit, "total": len(items)}
        return 200, {"data": items[(page - 1) * limit : page * limit], "meta": meta}
