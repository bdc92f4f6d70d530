-- What the app role calls. Each function runs in the caller's transaction and locks no shared row.

-- Tells apart the jobs of one lane that may have different keys. Null if none can.
create function pgdrain.variant(payload json, key_fields jsonb) returns integer
language plpgsql immutable
set search_path = pg_catalog, pg_temp
as $$
declare
    hashed text := '';
begin
    for n in 0 .. jsonb_array_length(key_fields) - 1 loop
        hashed := concat(hashed, ' ', payload ->> (key_fields ->> n));
    end loop;
    return hashtext(nullif(hashed, ''));
end $$;

-- The one way in for new jobs. Each name comes with a JSON array of payloads. The result is a JSON
-- array of the ids in order, or else the name that is not registered: raising would end the
-- caller's transaction.
create function pgdrain.add(
    names text[], payloads text[], delay interval, run_at timestamptz, priority integer,
    trace text, scheduled_for timestamptz default null
) returns text
language plpgsql
set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan
as $$
declare
    now timestamptz := statement_timestamp();
    asked timestamptz := coalesce(add.run_at, now + add.delay);
    settings record;
    start timestamptz;
    unknown text;
    ids bigint[] := '{}';
begin
    if cardinality(names) > 1 then
        select unnest(names) into unknown except select name from pgdrain.kind;
        if found then
            return to_json(unknown);
        end if;
    end if;

    for n in 1 .. cardinality(names) loop
        select id, scoped, retry_limit, debounce, singleton, key_fields into settings
        from pgdrain.kind where name = names[n];
        if not found then
            return to_json(names[n]);
        end if;
        -- A time in the past does not jump the queue.
        start := greatest(coalesce(asked, now + settings.debounce), now);

        with added as (
            insert into pgdrain.job (
                kind, workspace, payload, priority, retry_limit, run_at, due, twin, variant,
                scheduled_for, trace
            )
            select settings.id,
                case when settings.scoped then payload ->> 'workspace_id' else '' end,
                payload, add.priority, settings.retry_limit, start, start = now,
                -- A job with a time of its own is not absorbed before that time.
                case when settings.singleton and (asked > now) is not true
                     then jsonb_hash_extended(payload::jsonb, settings.id) end,
                case when settings.key_fields <> '[]'
                     then pgdrain.variant(payload, settings.key_fields) end,
                add.scheduled_for, add.trace
            from json_array_elements(payloads[n]::json) as entry (payload)
            returning id
        )
        select ids || array_agg(id) into ids from added;
    end loop;
    return to_json(ids);
end $$;

-- For triggers and other languages. Workers check the payload in full before they run it.
create function pgdrain.enqueue(
    name text, payload jsonb default '{}', delay interval default null,
    run_at timestamptz default null, priority integer default 0
) returns bigint
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    fields jsonb := (select kind.fields from pgdrain.kind where kind.name = enqueue.name);
    field record;
    problem text;
begin
    -- No message repeats a key or a value: either could be personal data.
    if fields is null then
        problem := 'no job of that name is registered. Check the name, or run the migration step';
    elsif jsonb_typeof(payload) is distinct from 'object' then
        problem := 'the payload must be a JSON object';
    elsif payload - array(select jsonb_object_keys(fields)) <> '{}' then
        problem := format('the payload has a key that %s does not declare', name);
    elsif length(payload::text) > 65536 then
        problem := 'the payload is over 64 KiB. Store the list and pass its id';
    elsif delay is not null and run_at is not null then
        problem := 'pass delay or run_at, not both';
    elsif coalesce(run_at, now() + delay) > now() + interval '36500 days' then
        problem := 'the job would run over 100 years from now';
    elsif priority is null or priority not between -32768 and 32767 then
        problem := 'priority must be between -32768 and 32767';
    end if;
    for field in select * from jsonb_each(fields) where problem is null loop
        payload := jsonb_build_object(field.key, field.value -> 'default') || payload;
        if payload -> field.key = 'null' and not field.value ? 'nullable' then
            problem := format('%s needs %s', name, field.key);
        elsif exists (
            select from jsonb_path_query(payload -> field.key, 'strict $.**') as part
            where jsonb_typeof(part) = 'object'
               or jsonb_typeof(part) = 'string' and part #>> '{}' !~ '^[A-Za-z0-9_.:+-]{1,255}$'
        ) then
            problem := format(
                '%s.%s is not an identifier. Store the text and pass its id', name, field.key);
        elsif field.value ? 'uuid' then
            -- One spelling, because keys and workspaces are compared as text.
            payload := payload || jsonb_build_object(
                field.key, lower((payload -> field.key)::text)::jsonb);
        end if;
    end loop;
    if problem is not null then
        raise invalid_parameter_value using message = format('pgdrain.enqueue: %s.', problem);
    end if;
    return pgdrain.add(array[name], array[format('[%s]', payload)], delay, run_at, priority, null)
        ::json ->> 0;
end $$;

-- Returns false for an unregistered name. An unchanged timetable keeps its next time.
create function pgdrain.set_schedule(name text, key text, cron text, time_zone text, payload json)
returns boolean
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
begin
    insert into pgdrain.runtime_schedule as stored (
        kind, key, declared, cron, time_zone, workspace, payload, next_at, planned
    )
    select kind.id, set_schedule.key, false, set_schedule.cron, set_schedule.time_zone,
        coalesce(set_schedule.payload ->> 'workspace_id', ''), set_schedule.payload,
        statement_timestamp(), false
    from pgdrain.kind where kind.name = set_schedule.name
    on conflict on constraint runtime_schedule_pkey do update set
        cron = excluded.cron, time_zone = excluded.time_zone,
        workspace = coalesce(set_schedule.payload ->> 'workspace_id', ''),
        payload = set_schedule.payload,
        next_at = case when (stored.cron, stored.time_zone) = (excluded.cron, excluded.time_zone)
                       then stored.next_at else excluded.next_at end,
        planned = stored.planned
            and (stored.cron, stored.time_zone) = (excluded.cron, excluded.time_zone);
    return found;
end $$;

create function pgdrain.remove_schedule(name text, key text) returns boolean
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
begin
    delete from pgdrain.runtime_schedule as stored
    where stored.kind = (select id from pgdrain.kind where kind.name = remove_schedule.name)
      and stored.key = remove_schedule.key;
    return found;
end $$;
