-- What operators do to jobs. A null `scope` means any workspace.

-- Returns the jobs that were cancelled or, if running, told to stop.
create function pgdrain.cancel(job_ids bigint[], scope text) returns setof bigint
language plpgsql
set search_path = pg_catalog, pg_temp
set jit = off
set enable_seqscan = off
as $$
declare
    held pgdrain.job;
begin
    for held in
        select * from pgdrain.job where id = any (job_ids) and (scope is null or workspace = scope)
        order by id for update
    loop
        if held.claim is null then
            perform pgdrain.discard(held);
        else
            update pgdrain.job set cancelled = true where id = held.id;
        end if;
        return next held.id;
    end loop;
end $$;

-- Sends dead letters back under their own ids, with all their retries. Returns how many.
create function pgdrain.redrive(job_ids bigint[]) returns integer
language plpgsql
set search_path = pg_catalog, pg_temp
set jit = off
set enable_seqscan = off
as $$
declare
    sent integer;
begin
    with gone as (
        delete from pgdrain.dead_letter where id = any (array(
            select id from pgdrain.dead_letter where id = any (job_ids) order by id for update
        ))
        returning *
    )
    insert into pgdrain.job (
        id, created_at, kind, workspace, payload, priority, retry_limit, run_at, due, settled_at,
        merged, scheduled_for, trace, code, retryable, location, variant
    )
    select id, created_at, kind, workspace, payload, priority, retry_limit, now(), true, died_at,
        merged, scheduled_for, trace, code, retryable, location,
        (select pgdrain.variant(payload, key_fields) from pgdrain.kind
            where id = gone.kind and limited)
    from gone;
    get diagnostics sent = row_count;
    return sent;
end $$;

-- One batch of a purge. The workspace stays paused until nothing of it is left. Running jobs are
-- told to stop, and with `force` are deleted from under handlers that have not.
create function pgdrain.purge(scope text, force boolean) returns json
language plpgsql
set search_path = pg_catalog, pg_temp
set jit = off
set enable_seqscan = off
set enable_bitmapscan = off
set enable_sort = off
set enable_incremental_sort = off
as $$
declare
    batch constant integer := 10000;
    kinds integer[] := array(select id from pgdrain.kind where scoped);
    running bigint[];
    jobs integer;
    letters integer;
    finished integer;
    schedules integer;
    done boolean;
begin
    insert into pgdrain.paused_workspace values (scope) on conflict do nothing;
    delete from pgdrain.runtime_schedule where workspace = scope;
    get diagnostics schedules = row_count;

    running := array(
        select job.id from pgdrain.claim
        join pgdrain.job on job.id = any (claim.job_ids) and job.claim = claim.id
        where job.workspace = scope for update of job skip locked
    );
    if force then
        perform pgdrain.free_slots(running);
        delete from pgdrain.job where id = any (running);
    else
        update pgdrain.job set cancelled = true, merged = null
        where id = any (running) and (cancelled is null or merged is not null);
    end if;

    delete from pgdrain.job where ctid = any (array(
        select ctid from pgdrain.job
        where kind = any (kinds) and workspace = scope and claim is null
        order by kind, due, gate limit batch for update skip locked
    ));
    get diagnostics jobs = row_count;
    jobs := jobs + case when force then cardinality(running) else 0 end;

    delete from pgdrain.dead_letter where ctid = any (array(
        select ctid from pgdrain.dead_letter
        where workspace = scope limit batch for update skip locked
    ));
    get diagnostics letters = row_count;

    delete from pgdrain.history where ctid = any (array(
        select ctid from pgdrain.history where kind = any (kinds) and workspace = scope
        limit batch for update skip locked
    ));
    get diagnostics finished = row_count;

    done := (select id from pgdrain.job where kind = any (kinds) and workspace = scope
             order by kind, due, gate limit 1) is null
        and not exists (select from pgdrain.dead_letter where workspace = scope)
        and not exists (select from pgdrain.history where kind = any (kinds) and workspace = scope);
    if done then
        -- Slots stay for the sake of shared rates, without saying whose they were.
        update pgdrain.slot set workspace = '' where ctid = any (array(
            select ctid from pgdrain.slot
            where kind = any (kinds) and free_at < 'infinity' and workspace = scope
            for update skip locked
        ));
        update pgdrain.kind set turn = '{}'
        where scope in (select value from jsonb_each_text(turn));
        delete from pgdrain.paused_workspace where workspace = scope;
    end if;
    return json_build_object(
        'jobs', jobs, 'dead_letters', letters, 'history', finished, 'schedules', schedules,
        'done', done);
end $$;
