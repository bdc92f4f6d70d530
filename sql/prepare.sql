-- Opens every migration: one at a time, and never queueing long behind a lock, because every
-- enqueue would queue behind the migration in turn.
select pg_advisory_xact_lock(hashtext('pgdrain.migrate'), 0);
set local lock_timeout = '5s';
do $$
begin
    -- IF NOT EXISTS would need the right to create schemas even where one was made for us.
    if to_regnamespace('pgdrain') is null then
        create schema pgdrain;
    end if;
    if to_regclass('pgdrain.version') is null then
        create table pgdrain.version (version_num varchar(32) primary key);
    end if;
end $$;
