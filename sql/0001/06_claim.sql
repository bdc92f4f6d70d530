-- Locks up to each lane's quota of jobs, from the position where the worker left that lane.
create function pgdrain.pick(
    kind_id integer, key bigint, level smallint, lanes jsonb, at_least integer
)
returns table (lane_numbers bigint[], tids tid[], ids bigint[])
language plpgsql
set search_path = pg_catalog, pg_temp
set enable_sort = off
set enable_incremental_sort = off
as $$
begin
    return query
    select array_agg(lane.n - 1), array_agg(job.ctid), array_agg(job.id)
    from rows from (
        jsonb_to_recordset(lanes) as (workspace text, at bigint, id bigint, quota integer)
    ) with ordinality as lane (workspace, at, id, quota, n)
    cross join lateral (
        select job.ctid, job.id from pgdrain.job
        where job.kind = kind_id and job.due and job.gate = key and job.priority = level
          and job.workspace = lane.workspace collate "C"
          and (job.run_at, job.id)
              >= (to_timestamp(0) + lane.at * interval '1 microsecond', lane.id)
          and job.claim is null
          and not exists (
              select from pgdrain.paused_workspace as paused
              where paused.workspace = lane.workspace collate "C")
        order by job.run_at, job.id limit greatest(lane.quota, at_least) for update skip locked
    ) as job;
end $$;

-- The same for lanes that are jammed: parking a burst behind a full key takes a while, and the
-- other keys need not wait for it. Takes the first job of each key that has room.
create function pgdrain.pick_around(kind_id integer, level smallint, lanes jsonb)
returns table (lane_numbers bigint[], tids tid[], ids bigint[])
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
begin
    return query
    select array_agg(lane.n - 1), array_agg(job.ctid), array_agg(job.id)
    from rows from (jsonb_to_recordset(lanes) as (workspace text, quota integer))
        with ordinality as lane (workspace, quota, n)
    cross join lateral (
        select job.ctid, job.id from pgdrain.job
        where job.claim is null and job.id = any (array(
            select job_id from pgdrain.keys(kind_id, pgdrain.heads(
                kind_id, level, lane.workspace, lane.quota + 200 / jsonb_array_length(lanes)))
            group by job_id having min(room) > 0 order by job_id limit lane.quota
        ))
        for update skip locked
    ) as job;
end $$;

-- Claims jobs of one kind. The payloads come back apart, in the order of the ids, because the
-- worker validates each from its text.
create function pgdrain.take(request jsonb, out reply json, out payloads text[])
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    sweep constant integer := 500;
    kind_id integer := request -> 'kind';
    level smallint := request -> 'priority';
    settings record;
    picked record;
    admitted bigint[];
    blocked jsonb;
    claim_id bigint;
    claimed record;
    absorbed integer := 0;
    parked integer := 0;
    now timestamptz;
begin
    select limited, singleton into settings from pgdrain.kind
    where id = kind_id and policy = request -> 'policy' and not paused;
    if not found or settings.limited and not pgdrain.lock_kind(kind_id) then
        return;
    end if;

    if (request -> 'jammed')::boolean then
        select * into picked from pgdrain.pick_around(kind_id, level, request -> 'lanes');
        blocked := request -> 'lanes';
    else
        select * into picked from pgdrain.pick(kind_id, 0, level, request -> 'lanes', 0);
        if picked.ids is null then
            return;
        end if;
    end if;
    now := clock_timestamp();
    admitted := case when settings.limited then pgdrain.admit(kind_id, picked.ids)
                     else picked.ids end;

    insert into pgdrain.claim (kind, claimed_at, expires_at, beat_by, job_ids)
    select kind_id, now, now + make_interval(secs => (request -> 'lease')::float8),
        now + make_interval(secs => (request ->> 'heartbeat')::float8), admitted
    where admitted <> '{}'
    returning id into claim_id;

    with taken as (
        update pgdrain.job set claim = claim_id
        from unnest(picked.lane_numbers, picked.tids, picked.ids) as entry (lane, tid, id)
        where job.ctid = entry.tid and (not settings.limited or entry.id = any (admitted))
        returning entry.lane, job.id, job.run_at, job.payload,
            job.failures > 0 or job.retry_limit = 0 or job.scheduled_for is not null
                or job.trace is not null as unusual
    )
    select array_agg(lane) as lanes, array_agg(id) as ids, array_agg(payload::text) as payloads,
        array_agg((date_part('epoch', run_at) * 1e6)::bigint) as times,
        array_agg(id) filter (where unusual) as unusual
    into claimed from taken;

    if settings.singleton then
        absorbed := pgdrain.merge(kind_id, admitted);
    end if;
    if blocked is not null or cardinality(admitted) < cardinality(picked.ids) then
        -- Park what was turned away and, in a lane that gave nothing, much of what lies behind it.
        blocked := coalesce(blocked, (
            select jsonb_agg(request -> 'lanes' -> lane::integer) from (
                select lane from unnest(picked.lane_numbers, picked.ids) as entry (lane, id)
                group by lane having not bool_or(id = any (admitted))
            ) as lanes
        ));
        parked := pgdrain.park(kind_id, array(
            select unnest(picked.ids) except select unnest(admitted)
            union
            select unnest(ids)
            from pgdrain.pick(kind_id, 0, level, blocked, sweep / jsonb_array_length(blocked))
        ));
    end if;

    payloads := claimed.payloads;
    reply := json_build_object(
        'claim', claim_id, 'now', (date_part('epoch', now) * 1e6)::bigint,
        'lanes', claimed.lanes, 'ids', claimed.ids, 'times', claimed.times,
        'merged', absorbed, 'parked', parked, 'jammed', parked >= sweep / 2,
        -- Most jobs are on their first attempt, with retries left, and need no more than an id.
        'details', (
            select json_object_agg(id, json_build_array(
                failures + 1, failures >= retry_limit, date_part('epoch', scheduled_for), trace))
            from pgdrain.job
            where id = any (case when absorbed > 0 then admitted else claimed.unusual end)
        )
    );
end $$;

-- A worker's one statement: settle, heartbeat, claim, then survey.
--
-- The settings pin the plans of everything that it calls. A queue's statistics are always stale,
-- and a SET clause, unlike a session setting, is safe behind a pooler.
create function pgdrain.exchange(request jsonb, out reply json, out payloads text[])
language plpgsql
set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan
set jit = off
set enable_seqscan = off
set enable_bitmapscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_material = off
set enable_memoize = off
as $$
declare
    batch record;
    done integer;
    completed json[] := '{}';
    settled text[];
    lost bigint[];
    taken record;
    takes json[] := '{}';
begin
    -- After a failover, an idle worker would otherwise poll the old primary for ever.
    if current_setting('transaction_read_only')::boolean then
        raise read_only_sql_transaction;
    end if;
    -- Slots are counted after a lock is taken, which an earlier snapshot would defeat. On this
    -- error the worker starts to ask for read committed.
    if current_setting('transaction_isolation') <> 'read committed' then
        raise invalid_transaction_state using message = 'pgdrain needs read committed.';
    end if;
    -- Before any policy is read: change_policy() relies on it.
    lock table pgdrain.claim in row exclusive mode;

    for batch in
        select * from jsonb_to_recordset(request -> 'completed')
            as entry (claim bigint, ids bigint[])
    loop
        done := pgdrain.complete(batch.claim, batch.ids);
        completed := completed || json_build_array(done, array(
            select id from pgdrain.job
            where done < cardinality(batch.ids) and id = any (batch.ids) and claim = batch.claim
        ));
    end loop;

    if request ? 'ended' then
        settled := array(
            select pgdrain.settle(
                claim, id, outcome, code, retryable, location, make_interval(secs => delay),
                fingerprint)
            from jsonb_to_recordset(request -> 'ended') as entry (
                claim bigint, id bigint, outcome text, code text, retryable boolean, location text,
                delay float8, fingerprint text)
        );
    end if;

    if request ? 'closed' then
        perform pgdrain.close((request ->> 'closed')::bigint[]);
    end if;

    for batch in
        select * from jsonb_to_recordset(request -> 'running')
            as entry (claim bigint, ids bigint[], heartbeat float8)
    loop
        update pgdrain.claim
        set beat_by = clock_timestamp() + make_interval(secs => batch.heartbeat)
        where id = batch.claim and batch.heartbeat is not null;
        lost := lost || array(
            select unnest(batch.ids) except
            select id from pgdrain.job
            where id = any (batch.ids) and claim = batch.claim and cancelled is null
        );
    end loop;

    for batch in select value from jsonb_array_elements(request -> 'takes') loop
        taken := pgdrain.take(batch.value);
        takes := takes || array[taken.reply];
        payloads := payloads || taken.payloads;
    end loop;

    reply := json_build_object(
        'completed', completed, 'settled', settled, 'lost', lost, 'takes', takes,
        'survey', case when request ? 'survey'
                       then pgdrain.survey(request -> 'survey', (request -> 'most')::integer) end
    );
end $$;
