-- The periodic passes. Each does a bounded batch, waits for no lock, and says if more is left.

-- True for one caller per interval. A timestamp, not a leader: a short drain could not be one.
create function pgdrain.begin_pass(pass_name text, every interval) returns boolean
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
begin
    update pgdrain.pass set ran_at = clock_timestamp() where name = (
        select name from pgdrain.pass
        -- Slightly early counts, or a lone worker's punctual timer would miss every other pass.
        where name = pass_name and (ran_at > clock_timestamp() - every * 0.9) is not true
        for update skip locked
    );
    return found or every = '0';
end $$;

-- Fails the attempts of claims that outlived their timeout or missed their heartbeat.
create function pgdrain.recover(out recovered json[], out more boolean)
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    expired record;
    orphan record;
    result text;
    unfinished boolean;
begin
    recovered := '{}';
    more := false;
    for expired in
        select claim.*, kind.name,
            case when beat_by < expires_at then 'jobs.heartbeat_lost'
                 else 'jobs.timed_out' end as code
        from pgdrain.claim join pgdrain.kind on kind.id = claim.kind
        where least(expires_at, beat_by) < clock_timestamp()
        order by claim.id for update of claim skip locked
    loop
        more := cardinality(recovered) >= 2000;
        exit when more;
        unfinished := false;
        for orphan in
            select id, workspace, failures from pgdrain.job
            where id = any (expired.job_ids) and claim = expired.id
        loop
            result := pgdrain.settle(
                expired.id, orphan.id, 'failed', expired.code, true, null, null, null);
            if result = 'locked' then
                unfinished := true;
            elsif result <> 'stale' then
                recovered := recovered || json_build_object(
                    'job_id', orphan.id, 'kind', expired.kind, 'name', expired.name,
                    'workspace', orphan.workspace, 'attempt', orphan.failures + 1,
                    'code', expired.code, 'result', result);
            end if;
        end loop;
        delete from pgdrain.claim where id = expired.id and not unfinished;
    end loop;
end $$;

-- Deletes what has been kept long enough, never a live job. True if more is left.
create function pgdrain.clean() returns boolean
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    batch constant integer := 5000;
    deleted integer;
    more boolean;
begin
    delete from pgdrain.history where ctid = any (array(
        select old.ctid from pgdrain.kind, lateral (
            select ctid from pgdrain.history
            where history.kind = kind.id and finished_at <= now() - kind.keep_completed
            order by finished_at limit batch for update skip locked
        ) as old limit batch
    ));
    get diagnostics deleted = row_count;
    more := deleted = batch;

    delete from pgdrain.dead_letter where ctid = any (array(
        select ctid from pgdrain.dead_letter where died_at < now() - interval '30 days'
        order by died_at limit batch for update skip locked
    ));
    get diagnostics deleted = row_count;
    more := more or deleted = batch;

    delete from pgdrain.total where ctid = any (array(
        select ctid from pgdrain.total where minute < now() - interval '2 days'
        order by minute limit batch for update skip locked
    ));
    get diagnostics deleted = row_count;
    return more or deleted = batch;
end $$;

-- Runs the passes whose interval is given and has elapsed; zero forces one. Due schedules come
-- back for the worker to work out their next times, from those after `after`.
create function pgdrain.maintain(shell text, recovery float8, schedules float8, after json)
returns json
language plpgsql
set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan
set jit = off
set enable_seqscan = off
set enable_bitmapscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_material = off
as $$
declare
    recovered json[] := '{}';
    more_to_recover boolean := false;
    more_to_clean boolean := false;
    due json[] := '{}';
begin
    perform pgdrain.begin_pass(shell, '0');     -- notes a worker or drain; a pump has no row
    if recovery is not null and pgdrain.begin_pass('recovery', make_interval(secs => recovery)) then
        lock table pgdrain.claim in row exclusive mode;
        select * into recovered, more_to_recover from pgdrain.recover();
        more_to_clean := pgdrain.clean();
    end if;
    if schedules is not null
        and pgdrain.begin_pass('schedule', make_interval(secs => schedules))
    then
        due := array(
            select to_json(entry) from (
                select next_at, kind, key, declared, cron, time_zone, planned,
                    (select name from pgdrain.kind where id = schedule.kind)
                from pgdrain.schedule
                where next_at <= statement_timestamp() and (next_at, kind, key, declared) > (
                    coalesce((after ->> 'next_at')::timestamptz, '-infinity'),
                    coalesce((after ->> 'kind')::integer, 0), after ->> 'key',
                    (after ->> 'declared')::boolean)
                order by next_at, kind, key, declared limit 1000
            ) as entry
        );
    end if;
    return json_build_object(
        'now', statement_timestamp(), 'recovered', recovered,
        'more', more_to_recover or more_to_clean,
        'schedules', due, 'more_schedules', cardinality(due) = 1000);
end $$;

-- Advances schedules and enqueues their jobs together, for those that no one else has advanced or
-- changed since they were read. Returns how many jobs.
create function pgdrain.fire(advances json) returns integer
language plpgsql
set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan
set jit = off
set enable_seqscan = off
set enable_bitmapscan = off
as $$
declare
    entry record;
    stored record;
    fired integer := 0;
begin
    for entry in
        select * from json_to_recordset(advances) as entry (
            name text, kind integer, key text, declared boolean, next_at timestamptz,
            occurrence timestamptz, following timestamptz)
    loop
        select payload, next_at into stored from pgdrain.schedule
        where kind = entry.kind and key = entry.key and declared = entry.declared
        for update skip locked;
        continue when stored.next_at is distinct from entry.next_at;

        update pgdrain.schedule
        set next_at = entry.following, planned = true,
            fired_at = coalesce(entry.occurrence, fired_at)
        where kind = entry.kind and key = entry.key and declared = entry.declared;
        if entry.occurrence is not null then
            perform pgdrain.add(
                array[entry.name], array[format('[%s]', stored.payload)], null, null, 0, null,
                entry.occurrence);
            fired := fired + 1;
        end if;
    end loop;
    return fired;
end $$;

-- Adds a worker's totals, and notes whose turn comes next for a drain in another process.
create function pgdrain.record(totals json, turns jsonb) returns void
language plpgsql
set search_path = pg_catalog, pg_temp
set jit = off
set enable_seqscan = off
set enable_bitmapscan = off
as $$
begin
    insert into pgdrain.total as stored
    select minute, entry.*
    from json_to_recordset(totals) as entry (
        kind integer, event text, code text, count bigint, seconds float8, longest float8),
        unnest(array[date_trunc('minute', now()), 'infinity']) as minute
    order by 1, 2, 3, 4                 -- one order for all workers, so that they cannot deadlock
    on conflict (minute, kind, event, code) do update set
        count = stored.count + excluded.count,
        seconds = stored.seconds + excluded.seconds,
        longest = greatest(stored.longest, excluded.longest);

    update pgdrain.kind set turn = coalesce((
        select jsonb_build_object(priority, workspace)
        from pgdrain.lanes(kind.id, 0, turns -> kind.id::text, 1)
    ), '{}')
    where id in (select id from pgdrain.kind where turns ? id::text for update skip locked);
end $$;
