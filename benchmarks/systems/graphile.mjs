// Graphile Worker with its local queue and batched settlement on. It keeps no history.
import { setTimeout as sleep } from "node:timers/promises";
import { CONCURRENCY, SLEEP_MS, load, main } from "./harness.mjs";

const { Logger, run, runMigrations } = await load("graphile-worker");
const TASK = "push";
const logger = new Logger(() => (level, message) => {
  if (level === "error") console.error(message);
});

await main({
  install: (order) => runMigrations({ connectionString: order.url, logger }),

  // Its SQL functions are the documented way to enqueue in the caller's transaction.
  producer: (order, client) => ({
    send: (batch) =>
      client.query(
        batch.length === 1
          ? {
              name: "one",
              text: "select id from graphile_worker.add_job($1, $2)",
              values: [TASK, batch[0]],
            }
          : {
              name: "many",
              text: `select id from graphile_worker.add_jobs(array(
                select json_populate_recordset(null::graphile_worker.job_spec, $1::json)))`,
              values: [JSON.stringify(batch.map((payload) => ({ identifier: TASK, payload })))],
            },
      ),
    stop() {},
  }),

  worker: (order, call) =>
    run({
      logger,
      noHandleSignals: true,
      taskList: {
        [TASK]: async (payload, { job }) => {
          call(job.id);
          if (order.handler === "sleep") await sleep(SLEEP_MS);
        },
      },
      preset: {
        worker: {
          connectionString: order.url,
          concurrentJobs: CONCURRENCY,
          localQueue: { size: 500 },
          completeJobBatchDelay: 0,
          failJobBatchDelay: 0,
        },
      },
    }),
});
