import { Readable } from "node:stream";
import { LRUCache } from "lru-cache";
import type { Context } from "../context.ts";
import { condition, Problem } from "../control/conditions.ts";
import type { Condition, Kind, NamespacedObject, Status, Strings } from "../control/objects.ts";
import { imageRequestOf } from "../pod/image-request.ts";
import { podOf } from "../pod/spec.ts";
import { isVarveStatus } from "../varve/client.ts";

const IMAGES_AT_ONCE = 2;
const NODES_AT_ONCE = 8;
/** How soon a node that joins is warmed. */
const NODES_POLL_MS = 30_000;
/** After this long a tag is looked up again, and a node fetches what its cache has dropped. */
const TRUSTED = { ttl: 600_000, max: 100_000 };
const PROBLEM_LENGTH_MAX = 512;

interface ImageStatus {
  readonly image: string;
  readonly templateID?: string;
  readonly warmNodes: number;
  readonly problem?: string;
}

export interface ImageCache extends NamespacedObject {
  readonly spec: {
    /** Each is the part of a container that its template depends on. */
    readonly images: readonly { readonly image: string }[];
    readonly imagePullSecrets?: readonly { readonly name: string }[];
    readonly nodeNames?: readonly string[];
    readonly nodeSelector?: Strings;
  };
  readonly status?: Status & {
    readonly observedGeneration?: number;
    readonly readyImages?: number;
    readonly chosenNodes?: number;
    readonly warmNodes?: number;
    readonly images?: readonly ImageStatus[];
  };
}

export const IMAGE_CACHE: Kind<ImageCache> = {
  apiVersion: "varve.dev/v1beta1",
  kind: "ImageCache",
  plural: "imagecaches",
};

interface VarveNode {
  readonly nodeID: string;
  readonly name: string;
  readonly status: string;
  readonly labels: Strings;
}

interface Outcome {
  readonly image: string;
  readonly templateID?: string;
  readonly warm: readonly VarveNode[];
  readonly problem?: Problem;
}

const mapAtOnce = <Item, Result>(
  items: readonly Item[],
  concurrency: number,
  work: (item: Item) => Promise<Result>,
): Promise<Result[]> => Readable.from(items).map(work, { concurrency }).toArray();

function isChosen({ nodeNames, nodeSelector = {} }: ImageCache["spec"], { name, status, labels }: VarveNode): boolean {
  const matches = Object.entries(nodeSelector).every(([key, value]) => labels[key] === value);
  return status === "ready" && matches && (nodeNames?.includes(name) ?? true);
}

function readinessOf(outcomes: readonly Outcome[], nodes: readonly VarveNode[]): Condition {
  const index = outcomes.findIndex(({ problem }) => problem);
  const problem = outcomes[index]?.problem;
  if (problem) return condition("Ready", false, problem.reason, `spec.images[${index}]: ${problem.message}`);
  if (nodes.length > 0) return condition("Ready", true, "Warm", "Every chosen node has every image.");
  return condition("Ready", false, "NoNodes", "No ready node matches nodeNames and nodeSelector. See 'varve node ls'.");
}

/** Every step can be repeated, and templates are shared with sandboxes, so an ImageCache has nothing to undo. */
class ImageCaches {
  readonly #context: Context;
  readonly #templates = new LRUCache<string, string>(TRUSTED);
  readonly #warm = new LRUCache<string, true>(TRUSTED);

  constructor(context: Context) {
    this.#context = context;
  }

  async reconcile(given: ImageCache): Promise<number | undefined> {
    const { manager, varve } = this.#context;
    const { deletionTimestamp, generation: observedGeneration } = given.metadata;
    if (deletionTimestamp) return undefined;
    if (given.status?.observedGeneration !== observedGeneration)
      await manager.setStatus(IMAGE_CACHE, given, { observedGeneration }, [condition("Ready", false, "Warming")]);
    const nodes = (await varve.call<VarveNode[]>("GET", "/varve/nodes")).filter((node) => isChosen(given.spec, node));
    const outcomes = await mapAtOnce(given.spec.images, IMAGES_AT_ONCE, (entry) => this.#cache(given, entry, nodes));
    const ready = readinessOf(outcomes, nodes);
    const status = {
      chosenNodes: nodes.length,
      warmNodes: nodes.filter((node) => outcomes.every(({ warm }) => warm.includes(node))).length,
      readyImages: outcomes.filter(({ templateID }) => templateID).length,
      images: outcomes.map(({ image, templateID, warm, problem }) => ({
        image,
        templateID,
        warmNodes: warm.length,
        problem: problem?.message.slice(0, PROBLEM_LENGTH_MAX).toWellFormed(),
      })),
    };
    const isFine = ["Warm", "Warming"].includes(ready.reason);
    await manager.setStatus(IMAGE_CACHE, given, status, [ready], isFine ? "Normal" : "Warning");
    return NODES_POLL_MS;
  }

  /** Never rejects, so that one bad image or node holds up no other. */
  async #cache(cache: ImageCache, entry: { readonly image: string }, nodes: readonly VarveNode[]): Promise<Outcome> {
    const { image } = entry;
    const key = JSON.stringify([cache.metadata.uid, cache.spec.imagePullSecrets, entry]);
    let templateID: string;
    try {
      templateID = this.#templates.get(key) ?? (await this.#makeTemplate(cache, entry));
      if (!this.#templates.has(key)) this.#templates.set(key, templateID);
    } catch (error) {
      const problem = error instanceof Problem ? error : new Problem("ReconcilerError", (error as Error).message);
      return { image, warm: [], problem };
    }
    const results = await mapAtOnce(nodes, NODES_AT_ONCE, async (node) => ({
      problem: await this.#warmUp(node, templateID).catch((error: Error) => {
        if (isVarveStatus(error, 404)) this.#templates.delete(key);
        // Varve answers so while the fetching goes on.
        return new Problem(isVarveStatus(error, 503) ? "Warming" : "WarmFailed", `${node.name}: ${error.message}`);
      }),
    }));
    const warm = nodes.filter((_, index) => !results[index].problem);
    return { image, templateID, warm, problem: results.find(({ problem }) => problem)?.problem };
  }

  /** By way of a pod, so that it is the very template that such a container gets. */
  async #makeTemplate({ metadata: { namespace }, spec }: ImageCache, entry: object): Promise<string> {
    const { images } = this.#context;
    const containers = [{ name: "image", ...entry }];
    const request = imageRequestOf(
      namespace,
      podOf({ podTemplate: { spec: { containers, imagePullSecrets: spec.imagePullSecrets } } }),
    );
    const made = await images.describe(namespace, (await images.obtain(request)).template);
    if (made) return made.id;
    images.forget(request);
    throw new Problem("Warming", "Its template was deleted, and is made again.");
  }

  async #warmUp({ nodeID }: VarveNode, template: string): Promise<undefined> {
    const key = `${nodeID}/${template}`;
    if (this.#warm.has(key)) return;
    await this.#context.varve.call("POST", "/varve/warm", { body: { template, nodeID } });
    this.#warm.set(key, true);
  }
}

export function reconcileImageCaches(context: Context): void {
  const caches = new ImageCaches(context);
  context.manager.reconcile(IMAGE_CACHE, (cache) => caches.reconcile(cache));
}
