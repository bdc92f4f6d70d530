-- Opens every migration: one at a time, and never queueing long behind a lock, because every
-- enqueue would queue behind the migration in turn.
do $$
begin
    perform pg_advisory_xact_lock(hashtext('pgdrain.migrate'), 0);
    set local lock_timeout = '5s';
    -- IF NOT EXISTS would need the right to create schemas even where one was made for us, and
    -- to_regnamespace() could answer from a cache that predates the wait.
    if not exists (select from pg_namespace where nspname = 'pgdrain') then
        create schema pgdrain;
    end if;
    if not exists (
        select from pg_tables where schemaname = 'pgdrain' and tablename = 'version'
    ) then
        create table pgdrain.version (version_num varchar(32) primary key);
    end if;
end $$;
