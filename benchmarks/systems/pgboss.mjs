// pg-boss. Plain jobs are fetched in batches, without a pause while batches come back full.
// Singletons use a stately queue, one job a fetch, with each worker woken when its job ends.
import { setTimeout as sleep } from "node:timers/promises";
import { CONCURRENCY, SLEEP_MS, load, main } from "./harness.mjs";

const { PgBoss } = await load("pg-boss");
const QUEUE = "push";
const BATCH = 50;
const STATELY_WORKERS = 10; // one for each connection of its pool: more are no faster

async function start(order) {
  const boss = new PgBoss(order.url);
  boss.on("error", console.error);
  return boss.start();
}

await main({
  async install(order) {
    const boss = await start(order);
    await boss.createQueue(QUEUE, { policy: order.policy ? "stately" : "standard" });
    await boss.stop();
  },

  async producer(order, client) {
    const boss = await start(order);
    const db = { executeSql: (text, values) => client.query(text, values) };
    const key = (data) => (order.policy ? data.property_id : undefined);
    const entry = (data) => ({ data, singletonKey: key(data) });
    return {
      send: (batch) =>
        batch.length === 1
          ? boss.send(QUEUE, batch[0], { db, singletonKey: key(batch[0]) })
          : boss.insert(QUEUE, batch.map(entry), { db }),
      stop: () => boss.stop(),
    };
  },

  async worker(order, call) {
    const boss = await start(order);
    if (order.policy) {
      for (let n = 0; n < STATELY_WORKERS; n++) {
        const worker = await boss.work(QUEUE, async ([job]) => {
          call(job.id);
          boss.notifyWorker(worker);
        });
      }
    } else {
      const options = {
        batchSize: BATCH,
        localConcurrency: CONCURRENCY / BATCH,
        burstWhenBatchFull: true,
        pollingIntervalSeconds: 0.5,
      };
      await boss.work(QUEUE, options, async (jobs) => {
        for (const job of jobs) call(job.id);
        if (order.handler === "sleep") await Promise.all(jobs.map(() => sleep(SLEEP_MS)));
      });
    }
    return boss;
  },
});
