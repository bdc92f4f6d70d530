-- A survey tells a worker which lanes have jobs. It reads from the head of the index, so it also
-- finds what landed behind a claim's position: late commits, retries and higher priorities.

-- The first job of each unpaused lane behind a gate: highest priority first and, within one, from
-- the workspace that `turn` names for it, all the way round. One index probe per lane. `at` is its
-- run_at in microseconds.
--
-- With sorting off, here and elsewhere, only job_turn can give the order, whatever the statistics.
create function pgdrain.lanes(kind_id integer, key bigint, turn jsonb, most integer)
returns table (priority smallint, workspace text, at bigint, id bigint)
language plpgsql stable
set search_path = pg_catalog, pg_temp
set enable_sort = off
set enable_incremental_sort = off
as $$
declare
    head record;
    below integer := 32768;
    start text collate "C";
    listed integer;
begin
    while most > 0 loop
        select job.priority, job.workspace, job.run_at, job.id into head from pgdrain.job
        where job.kind = kind_id and job.due and job.gate = key and job.priority < below
          and job.claim is null
        order by job.priority desc, job.workspace, job.run_at, job.id limit 1;
        exit when not found;
        below := head.priority;
        start := greatest(turn ->> head.priority::text, head.workspace);

        -- A space sorts before every identifier character, so `workspace || ' '` is the place
        -- just after a workspace. The walk from the start comes first, then the one up to it.
        return query
        with recursive onward (workspace, run_at, id, next) as (
            select head.workspace, head.run_at, case when start = head.workspace then head.id end,
                greatest(start, head.workspace || ' ')
            union all
            select lane.*, lane.workspace || ' ' from onward, lateral (
                select job.workspace, job.run_at, job.id from pgdrain.job
                where job.kind = kind_id and job.due and job.gate = key
                  and job.priority = head.priority and job.workspace >= onward.next
                  and job.claim is null
                order by job.workspace, job.run_at, job.id limit 1
            ) as lane
        ), wrapped (workspace, run_at, id) as (
            select head.workspace, head.run_at, head.id where head.workspace < start
            union all
            select lane.* from wrapped, lateral (
                select job.workspace, job.run_at, job.id from pgdrain.job
                where job.kind = kind_id and job.due and job.gate = key
                  and job.priority = head.priority and job.workspace > wrapped.workspace
                  and job.workspace < start and job.claim is null
                order by job.workspace, job.run_at, job.id limit 1
            ) as lane
        )
        select head.priority, lane.workspace::text, (date_part('epoch', lane.run_at) * 1e6)::bigint,
            lane.id
        from (
            select onward.workspace, onward.run_at, onward.id from onward
            where onward.id is not null
            union all
            select * from wrapped
        ) as lane
        where not exists (
            select from pgdrain.paused_workspace as paused where paused.workspace = lane.workspace
        )
        limit most;
        get diagnostics listed = row_count;
        most := most - listed;
    end loop;
end $$;

-- Not min(), which reads every row when the statistics say that there are few.
create function pgdrain.next_due(kind_id integer) returns timestamptz
language plpgsql stable
set search_path = pg_catalog, pg_temp
as $$
begin
    return (
        select run_at from pgdrain.job where kind = kind_id and not due order by run_at limit 1
    );
end $$;

-- Makes delayed jobs due, wakes parked ones, and lists up to `most` lanes for each kind.
create function pgdrain.survey(kinds jsonb, most integer) returns json
language plpgsql
set search_path = pg_catalog, pg_temp
set enable_incremental_sort = off
as $$
declare
    now timestamptz := clock_timestamp();
    batch constant integer := 2000;
    asked record;
    made_due integer;
    next_due timestamptz;
    next_free timestamptz;
    lines json[] := '{}';
begin
    for asked in
        select kind.id, kind.singleton, kind.limited, kind.policy = entry.policy as allowed,
            kind.turn || entry.turn as turn
        from jsonb_to_recordset(kinds) as entry (id integer, policy jsonb, turn jsonb)
        join pgdrain.kind using (id)
        where not kind.paused
          -- Looking from the newest end, this passes no finished rows while any job waits.
          and ((select true from pgdrain.job where job.kind = kind.id
                order by job.due desc, job.run_at desc limit 1)
               or kind.limited and pgdrain.next_free(kind.id) <= now)
    loop
        if not asked.allowed then
            lines := lines || json_build_object('kind', asked.id, 'refused', true);
            continue;
        end if;

        made_due := 0;
        next_due := pgdrain.next_due(asked.id);
        if next_due <= now then
            update pgdrain.job set due = true,
                twin = case when asked.singleton and settled_at is null
                            then jsonb_hash_extended(payload::jsonb, kind) end
            where ctid = any (array(
                select ctid from pgdrain.job where kind = asked.id and not due and run_at <= now
                order by run_at limit batch for update skip locked
            ));
            get diagnostics made_due = row_count;
            next_due := pgdrain.next_due(asked.id);
        end if;

        next_free := case when asked.limited then pgdrain.wake(asked.id) end;

        lines := lines || json_build_object(
            'kind', asked.id,
            'turn', asked.turn,
            'behind', made_due = batch,
            'due_in', date_part('epoch', next_due - now),
            'free_in', date_part('epoch', next_free - now),
            'lanes', array(
                select json_build_array(priority, workspace, at, id)
                from pgdrain.lanes(asked.id, 0, asked.turn, most)
            )
        );
    end loop;
    return json_build_object(
        'lines', lines, 'seconds', date_part('epoch', clock_timestamp() - now));
end $$;
