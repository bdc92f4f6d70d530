-- name: publish
insert into guestcraft.webhook_event (workspace_id, id, type, subject_id) values ($1, $2, $3, $4);

-- name: fan_out
-- Gives up to $1 new events a delivery for each endpoint. Returns how many events.
with events as (
    update guestcraft.webhook_event set fanned_out = true where id in (
        select id from guestcraft.webhook_event where not fanned_out order by id limit $1)
    returning workspace_id, id
), deliveries as (
    insert into guestcraft.webhook_delivery (workspace_id, event_id, endpoint_id)
    select workspace_id, events.id, endpoint.id
    from events join guestcraft.webhook_endpoint as endpoint using (workspace_id)
    where endpoint.enabled
)
select count(*) from events;

-- name: due_deliveries
select event_id, endpoint_id, tries, url, secret, json_build_object(
    'type', event.type, 'timestamp', event.created_at,
    'data', json_build_object('id', event.subject_id)
)::text as body
from guestcraft.webhook_delivery as delivery
join guestcraft.webhook_event as event on event.id = delivery.event_id
join guestcraft.webhook_endpoint as endpoint on endpoint.id = delivery.endpoint_id
where due_at <= now() and endpoint.enabled and endpoint.resting_until <= now()
order by due_at limit $1;

-- name: record_try
update guestcraft.webhook_delivery set tries = tries + 1, result = $3, due_at = now() + $4
where event_id = $1 and endpoint_id = $2;

-- name: rest_endpoint
update guestcraft.webhook_endpoint set resting_until = greatest(resting_until, now() + $2)
where id = $1;

-- name: disable_endpoint
update guestcraft.webhook_endpoint set enabled = false where id = $1;

-- name: note_next_due
-- Tells the dispatcher, which cannot see deliveries, when to come back: in an hour at the latest.
update guestcraft.workspace set webhooks_due_at = least(now() + interval '1 hour', (
    select min(greatest(due_at, resting_until))
    from guestcraft.webhook_delivery as delivery
    join guestcraft.webhook_endpoint as endpoint on endpoint.id = delivery.endpoint_id
    where due_at is not null and endpoint.enabled
))
where id = $1;

-- name: take_due_workspaces
update guestcraft.workspace set webhooks_due_at = now() + interval '1 hour'
where webhooks_due_at <= now()
returning id;
