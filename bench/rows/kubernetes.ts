import { setTimeout as sleep } from "node:timers/promises";
import { pino } from "pino";
import { isTrue } from "../../packages/kube/src/control/conditions.ts";
import { Informer } from "../../packages/kube/src/control/informer.ts";
import { type Kind, type KubeObject, pathOf } from "../../packages/kube/src/control/objects.ts";
import { CLAIM, LABELS, POOL, SANDBOX, TEMPLATE } from "../../packages/kube/src/kinds.ts";
import { TestKubernetes } from "../../test/support/kube.ts";
import { TestServer } from "../../test/support/server.ts";
import { elapsedMs, type Row } from "../row.ts";

const CONFIG_MAP: Kind = { apiVersion: "v1", kind: "ConfigMap", plural: "configmaps" };
const POOL_SIZE = 2;
/** Both sides start on a machine that has finished with the round before. */
const REST_MS = 300;
const namespace = "default";

export const rows: Row[] = [
  {
    id: "claim",
    unit: "ms",
    rounds: 21,
    async prepare({ cleanup, note }) {
      const server = cleanup.use(await TestServer.start());
      const cluster = cleanup.use(await TestKubernetes.start());
      const controller = cluster.controller(server);
      const { signal } = cleanup.adopt(new AbortController(), (stop) => stop.abort());
      const follow = async <Item extends KubeObject>(kind: Kind<Item>): Promise<Informer<Item>> => {
        const informer = new Informer(cluster.api, kind);
        void informer.run(signal, pino(process.stderr));
        await informer.listed;
        return informer;
      };
      const [claims, sandboxes, configMaps] = [await follow(CLAIM), await follow(SANDBOX), await follow(CONFIG_MAP)];
      const create = ({ apiVersion, kind, plural }: Kind, name: string, fields: object): Promise<unknown> => {
        const body = { apiVersion, kind, metadata: { name }, ...fields };
        return cluster.api.request("POST", pathOf({ apiVersion, kind, plural }, { namespace }), body);
      };
      const containers = [{ name: "main", image: "varve://base", command: ["sleep", "infinity"] }];
      await create(TEMPLATE, "bench", { spec: { podTemplate: { spec: { containers } } } });
      await create(POOL, "bench", { spec: { replicas: POOL_SIZE, sandboxTemplateRef: { name: "bench" } } });

      let count = 0;
      /** From before the request until the watch shows the object, and a claim as ready. */
      async function time(
        kind: Kind,
        informer: Pick<Informer<KubeObject>, "onChange">,
        fields: object,
      ): Promise<number> {
        const isWarm = (it: KubeObject): boolean => isTrue(it, "Ready") && Boolean(it.metadata.labels?.[LABELS.pool]);
        await controller.until(() => sandboxes.all().length === POOL_SIZE && sandboxes.all().every(isWarm));
        await sleep(REST_MS);
        const name = `round-${++count}`;
        const seen = Promise.withResolvers<void>();
        informer.onChange((after) => {
          if (after?.metadata.name === name && (kind !== CLAIM || isTrue(after, "Ready"))) seen.resolve();
        });
        const ms = await elapsedMs(async () => {
          create(kind, name, fields).catch(seen.reject);
          await seen.promise;
        });
        if (sandboxes.get({ namespace, name })) throw new Error("The claim was not served from the pool.");
        await cluster.api.request("DELETE", pathOf(kind, { namespace, name }));
        return ms;
      }

      note(
        `a pool of ${POOL_SIZE}, one claim at a time; etcd, the API server, the controller and Varve share this machine`,
      );
      return {
        value: () => time(CLAIM, claims, { spec: { warmPoolRef: { name: "bench" } } }),
        baseline: () => time(CONFIG_MAP, configMaps, { data: { pool: "bench" } }),
      };
    },
  },
];
