-- Singletons, limits and rates. Keys are computed at the claim from the stored policy, so a
-- producer needs no lock and knows nothing of them.
--
-- A job whose key is full is parked behind it, out of the claim's way, until a slot frees. Slots
-- are counted, taken and removed only under their kind's lock. A settlement just dates its slot,
-- so no wake-up can slip between counting a slot and parking behind it.

create function pgdrain.lock_kind(kind_id integer) returns boolean
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
begin
    return pg_try_advisory_xact_lock(hashtext('pgdrain.kind'), kind_id);
end $$;

-- The first jobs parked behind a key.
create function pgdrain.parked(kind_id integer, key bigint, most integer) returns tid[]
language plpgsql stable
set search_path = pg_catalog, pg_temp
set enable_sort = off
set enable_incremental_sort = off
as $$
begin
    return array(
        select ctid from pgdrain.job where kind = kind_id and due and gate = key
        order by priority desc, workspace limit most
    );
end $$;

-- The first job of each variant in an unpaused lane. One index probe per variant.
create function pgdrain.heads(kind_id integer, level smallint, lane text, most integer)
returns bigint[]
language plpgsql stable
set search_path = pg_catalog, pg_temp
set enable_sort = off
set enable_incremental_sort = off
as $$
begin
    return array(
        with recursive walk (variant, id) as (
            select -2147483649, null::bigint
            where not exists (
                select from pgdrain.paused_workspace where workspace = lane collate "C")
            union all
            select head.* from walk, lateral (
                select job.variant::bigint, job.id from pgdrain.job
                where job.kind = kind_id and job.due and job.gate = 0 and job.priority = level
                  and job.workspace = lane collate "C" and job.variant > walk.variant
                  and job.claim is null
                order by job.variant, job.run_at, job.id limit 1
            ) as head
        )
        select id from walk where id is not null limit most
    );
end $$;

-- The keys of some jobs of one kind, with the room left in each.
create function pgdrain.keys(kind_id integer, job_ids bigint[])
returns table (
    job_id bigint, n bigint, priority smallint, workspace text, rule text, key bigint,
    room bigint, period interval
)
language plpgsql stable
set search_path = pg_catalog, pg_temp
as $$
begin
    return query
    with rules as materialized (
        select entry.key as name, (entry.value ->> 'slots')::bigint as slots,
            make_interval(secs => (entry.value ->> 'period')::float8) as period,
            array(select jsonb_array_elements_text(entry.value -> 'per')) as per, kind.fields
        from pgdrain.kind, jsonb_each(kind.policy) as entry where kind.id = kind_id
    ), keyed as (
        select job.id, listed.n, job.priority, job.workspace, rules.name, rules.slots, rules.period,
            hashtextextended(
                -- A payload from before a field was added reads as its default.
                rules.name || array(
                    select coalesce(job.payload ->> field, rules.fields -> field ->> 'default')
                    from unnest(rules.per) as field
                )::text,
                kind_id
            ) as key
        from unnest(job_ids) with ordinality as listed (id, n)
        cross join lateral (select * from pgdrain.job where job.id = listed.id offset 0) as job
        cross join rules
    )
    select keyed.id, keyed.n, keyed.priority, keyed.workspace::text, keyed.name, keyed.key,
        keyed.slots - max(case when keyed.first then (
            select count(slot.job_id) from pgdrain.slot where slot.key = keyed.key
        ) end) over (partition by keyed.key),
        keyed.period
    from (select *, row_number() over (partition by keyed.key) = 1 as first from keyed) as keyed;
end $$;

-- Gives slots to those candidates for which every key has room, and returns them in order.
create function pgdrain.admit(kind_id integer, candidates bigint[]) returns bigint[]
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    admitted bigint[];
begin
    with ranked as (
        select *, row_number() over (partition by key order by n) <= room as fits
        from pgdrain.keys(kind_id, candidates)
    ), judged as (
        select *, bool_and(fits) over (partition by n) as passes from ranked
    ), taken as (
        insert into pgdrain.slot (key, free_at, job_id, kind, priority, workspace, rule)
        select key, coalesce(clock_timestamp() + period, 'infinity'), job_id, kind_id, priority,
            workspace, rule
        from judged where passes
    )
    select array(select job_id from judged where passes group by n, job_id order by n)
    into admitted;
    return admitted;
end $$;

-- Each run absorbs the committed jobs with its payload that were never attempted: its handler has
-- yet to start, so it will see whatever their transactions wrote. Returns how many.
create function pgdrain.merge(kind_id integer, run_ids bigint[]) returns integer
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    run record;
    absorbed integer;
    most constant integer := 10000;     -- the rest are absorbed by the next run
    allowance integer := most;
begin
    for run in
        select job.id, job.payload::jsonb, jsonb_hash_extended(job.payload::jsonb, kind_id) as hash
        from pgdrain.job
        where job.id = any (run_ids) and (
            select true from pgdrain.job as other
            where other.twin = coalesce(job.twin, jsonb_hash_extended(job.payload::jsonb, kind_id))
              and other.claim is null limit 1)
    loop
        with gone as (
            delete from pgdrain.job where ctid = any (array(
                select ctid from pgdrain.job
                where twin = run.hash and kind + 0 = kind_id and payload::jsonb = run.payload
                  and claim is null         -- "+ 0" keeps the planner to job_twin
                limit allowance for update skip locked
            ))
            returning *
        ), kept as (
            insert into pgdrain.history (
                id, created_at, kind, attempts, state, workspace, payload, merged_into)
            select id, created_at, kind, 0, 'merged', workspace, payload, run.id from gone
            where (select keep_completed > '0' from pgdrain.kind where id = kind_id)
        ), twins as (
            select count(*), array_agg(id order by id) as ids, max(priority) as priority,
                max(retry_limit) as retry_limit, max(scheduled_for) as scheduled_for
            from gone
        )
        update pgdrain.job set
            merged = job.merged || twins.ids,
            priority = greatest(job.priority, twins.priority),
            retry_limit = greatest(job.retry_limit, job.failures + twins.retry_limit),
            scheduled_for = greatest(job.scheduled_for, twins.scheduled_for)
        from twins where job.id = run.id
        returning twins.count into absorbed;
        allowance := allowance - absorbed;
        exit when allowance = 0;
    end loop;
    return most - allowance;
end $$;

-- Parks those of the given locked jobs that have a full key. Returns how many.
create function pgdrain.park(kind_id integer, job_ids bigint[]) returns integer
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    parked integer;
begin
    with judged as (
        select *, max(key) filter (where room <= 0) over (partition by job_id) as gate
        from pgdrain.keys(kind_id, job_ids)
    ), reminded as (
        -- The job may have been woken for one of its other keys: pass that wake-up on.
        insert into pgdrain.slot (key, free_at, kind, priority, workspace, rule)
        select distinct on (key) key, clock_timestamp(), kind_id, priority, workspace, rule
        from judged
        where gate is not null and room > 0 and pgdrain.parked(kind_id, key, 1) <> '{}'
    )
    update pgdrain.job set gate = judged.gate
    from judged where job.id = judged.job_id and judged.gate = judged.key;
    get diagnostics parked = row_count;
    return parked;
end $$;

create function pgdrain.next_free(kind_id integer) returns timestamptz
language plpgsql stable
set search_path = pg_catalog, pg_temp
as $$
begin
    return (
        select free_at from pgdrain.slot where kind = kind_id and free_at < 'infinity'
        order by free_at limit 1
    );
end $$;

-- Removes freed slots and wakes as many parked jobs as there is room for, workspaces in turn.
-- Returns when a slot is next free, which is in the past if there is more to do.
create function pgdrain.wake(kind_id integer) returns timestamptz
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    now timestamptz := clock_timestamp();
    soonest timestamptz := pgdrain.next_free(kind_id);
    freed record;
    room integer;
    first record;
    woken integer;
begin
    if soonest is null or soonest > now or not pgdrain.lock_kind(kind_id) then
        return soonest;
    end if;

    for freed in
        with gone as (
            delete from pgdrain.slot where ctid = any (array(
                select ctid from pgdrain.slot
                where kind = kind_id and free_at <= now and free_at < 'infinity'
                order by free_at limit 1000 for update skip locked
            ))
            returning *
        )
        select latest.*, (kind.policy -> rule ->> 'slots')::bigint as slots
        from (select distinct on (key) * from gone order by key, free_at desc) as latest,
            pgdrain.kind
        where kind.id = kind_id and pgdrain.parked(kind_id, latest.key, 1) <> '{}'
    loop
        room := least(1000,
            freed.slots - (select count(job_id) from pgdrain.slot where key = freed.key));
        continue when room <= 0;

        select min(priority) as priority, jsonb_agg(lane) as lanes, count(*) into first from (
            select * from pgdrain.lanes(
                kind_id, freed.key, jsonb_build_object(freed.priority, freed.workspace || ' '),
                room)
            order by priority desc fetch first row with ties
        ) as lane;
        update pgdrain.job set gate = 0 where ctid = any ((
            select tids from pgdrain.pick(
                kind_id, freed.key, first.priority, first.lanes,
                room / greatest(first.count, 1)::integer)
        )::tid[]);
        get diagnostics woken = row_count;

        if woken = 0 then
            -- Only paused workspaces are left. Their own lanes will hold them back.
            update pgdrain.job set gate = 0 where ctid = any (array(
                select ctid from pgdrain.job
                where ctid = any (pgdrain.parked(kind_id, freed.key, 1000))
                for update skip locked
            ));
        end if;

        -- A woken job may be cancelled or paused before it takes the room, so look again.
        with earlier as (delete from pgdrain.slot where key = freed.key and job_id is null)
        insert into pgdrain.slot (key, free_at, kind, priority, workspace, rule)
        select freed.key,
            now + case when woken < room then interval '0' else interval '1 second' end,
            kind_id, freed.priority, freed.workspace, freed.rule
        where pgdrain.parked(kind_id, freed.key, 1) <> '{}';
    end loop;

    return pgdrain.next_free(kind_id);
end $$;

-- Moves a kind to another policy. A job that commits later meets it at its claim all the same.
create function pgdrain.change_policy(kind_id integer, new_policy jsonb) returns void
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    running bigint[];
    fields jsonb;
begin
    -- Waits for exchanges in flight, and holds back new ones until the commit.
    lock table pgdrain.claim in exclusive mode;
    running := array(
        select job.id from pgdrain.claim
        join pgdrain.job on job.id = any (claim.job_ids) and job.claim = claim.id
        where claim.kind = kind_id for update of job
    );
    update pgdrain.kind set policy = new_policy where id = kind_id returning key_fields into fields;

    -- A rate's slots stay, so that changing it does not reopen the current window.
    delete from pgdrain.slot
    where kind = kind_id and (rule <> 'rate' or not new_policy ? 'rate');
    insert into pgdrain.slot (key, free_at, job_id, kind, priority, workspace, rule)
    select key, 'infinity', job_id, kind_id, priority, workspace, rule
    from pgdrain.keys(kind_id, running) where period is null;

    update pgdrain.job set gate = 0, variant = pgdrain.variant(payload, fields),
        twin = case when new_policy ? 'singleton' and settled_at is null
                         and (due or twin is not null)
                    then jsonb_hash_extended(payload::jsonb, kind) end
    where kind = kind_id and claim is null
      and (gate <> 0 or (twin is not null) <> (new_policy ? 'singleton')
           or variant is distinct from pgdrain.variant(payload, fields));
end $$;
