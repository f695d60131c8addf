import { setTimeout as sleep } from "node:timers/promises";
import type { ClusterNode } from "@varve/e2b-api/internal";
import type { Command } from "commander";
import { parseDuration } from "../arguments.ts";
import { Client, segment } from "../client.ts";
import { CliError } from "../errors.ts";
import { type OutputFlags, printable, printListing, withOutputOptions } from "../listing.ts";
import { formatBytes } from "../output.ts";

const POLL_MS = 500;

const nodesOf = (client: Client): Promise<ClusterNode[]> => client.call("GET", "/varve/nodes");

async function list(flags: OutputFlags): Promise<void> {
  printListing(flags, await nodesOf(new Client()), {
    ID: ({ nodeID }) => nodeID,
    NAME: ({ name }) => name,
    STATUS: ({ status }) => status,
    RUNNING: ({ sandboxes }) => (sandboxes ? `${sandboxes.running + sandboxes.starting}` : ""),
    PAUSED: ({ sandboxes }) => `${sandboxes?.paused ?? ""}`,
    "FREE MEMORY": ({ memory }) =>
      memory ? `${formatBytes(memory.availableBytes)} of ${formatBytes(memory.totalBytes)}` : "",
    VMM: ({ vmm = "" }) => vmm,
    URL: ({ url = "" }) => url,
  });
}

async function find(client: Client, reference: string): Promise<ClusterNode> {
  const nodes = await nodesOf(client);
  const exact = nodes.filter(({ nodeID, name }) => reference === nodeID || reference === name);
  const matches = exact.length > 0 ? exact : nodes.filter(({ nodeID }) => reference && nodeID.startsWith(reference));
  if (matches.length === 1) return matches[0];
  if (matches.length === 0) throw new CliError(`No node has the ID or name "${reference}". See 'varve node ls'.`);
  throw new CliError(`"${reference}" could be ${matches[0].nodeID} or ${matches[1].nodeID}. Give the ID.`);
}

function progressOf({ status, sandboxes, problem }: ClusterNode): string {
  const left = sandboxes
    ? `${sandboxes.running + sandboxes.starting} running and ${sandboxes.paused} paused sandboxes are left.`
    : `The node is ${status}.`;
  return printable(problem ? `${left} ${problem}` : left);
}

async function drain(reference: string, flags: { wait: boolean; timeout?: number }): Promise<void> {
  const client = new Client();
  const { nodeID, name } = await find(client, reference);
  await client.call("PUT", `/varve/nodes/${segment(nodeID)}/drain`);
  if (!flags.wait) return;
  const deadline = Date.now() + 1000 * (flags.timeout ?? Infinity);
  for (let shown = ""; ; await sleep(POLL_MS)) {
    const node = (await nodesOf(client)).find((one) => one.nodeID === nodeID);
    if (node?.status === "drained") return console.error(`${printable(name)} is drained, and can be stopped.`);
    if (!node || node.status === "fenced") throw new CliError("The node left the cluster before it was drained.");
    if (node.status === "ready") throw new CliError("The drain was undone.");
    const progress = progressOf(node);
    if (Date.now() >= deadline) throw new CliError(`The node is not drained yet, and goes on draining. ${progress}`);
    if (progress !== shown) console.error(progress);
    shown = progress;
  }
}

async function undrain(reference: string): Promise<void> {
  const client = new Client();
  await client.call("DELETE", `/varve/nodes/${segment((await find(client, reference)).nodeID)}/drain`);
}

export function addNodeCommands(program: Command): void {
  const node = program.command("node").alias("nodes").description("list and drain a cluster's nodes");
  const reference = "its name, its ID, or the start of that";
  withOutputOptions(node.command("ls").alias("list")).description("list nodes").action(list);
  node
    .command("drain")
    .description("give a node no new sandboxes, and move those that it has to others")
    .argument("<node>", reference)
    .option("--no-wait", "return once it has begun")
    .option("--timeout <duration>", "stop waiting after this long, such as 10m", parseDuration)
    .action(drain);
  node
    .command("undrain")
    .description("let a node take sandboxes again; those that have moved stay where they are")
    .argument("<node>", reference)
    .action(undrain);
}
