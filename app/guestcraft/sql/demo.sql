-- name: fill_hotel
insert into guestcraft.workspace (id) values ('ws_00000000000000000000000001')
on conflict do nothing;

insert into guestcraft.property (workspace_id, id, name)
values ('ws_00000000000000000000000001', 'prop_00000000000000000000000001', 'Demo Hotel')
on conflict do nothing;

insert into guestcraft.guest (workspace_id, id, name, email, keep_until)
select 'ws_00000000000000000000000001', 'guest_0000000000000000000000000' || n,
    'Guest ' || n, 'guest' || n || '@example.com', current_date + 365
from generate_series(1, 3) as n
on conflict (workspace_id, id) do update set keep_until = excluded.keep_until;

insert into guestcraft.booking (workspace_id, id, property_id, guest_id, status, arrival, departure)
select 'ws_00000000000000000000000001', 'book_0000000000000000000000000' || n,
    'prop_00000000000000000000000001', 'guest_0000000000000000000000000' || n,
    'new', current_date + n, current_date + n + 2
from generate_series(1, 3) as n
on conflict (workspace_id, id) do update set
    guest_id = excluded.guest_id, status = excluded.status,
    arrival = excluded.arrival, departure = excluded.departure;

-- What the last start's demonstration left.
delete from guestcraft.export_request;
delete from guestcraft.webhook_event;

-- name: set_endpoint
insert into guestcraft.webhook_endpoint (workspace_id, id, url, secret)
values ($1, 'hook_00000000000000000000000001', $2, $3)
on conflict (workspace_id, id) do update set
    url = excluded.url, secret = excluded.secret, enabled = true;

-- name: extend_stay
update guestcraft.booking set departure = departure + 1, status = 'modified' where id = $1;

-- name: read_export
select document from guestcraft.export_request where id = $1;
