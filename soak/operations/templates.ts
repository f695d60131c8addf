// Whatever reads from the registry.
import { Sandbox, Template } from "e2b";
import { type Client, LIFETIME_MS } from "../client.ts";
import { DISK } from "../contents.ts";
import type { Image } from "../images.ts";
import type { Operation } from "./operation.ts";

const SHAPE = { cpuCount: 1, memoryMB: 256 };

const newImage = (client: Client): Promise<Image> => client.world.images.push(client.newSeed(), client.random.oneIn(2));

async function cold(client: Client): Promise<void> {
  const { reference: image, contents } = await newImage(client);
  const request = async (): Promise<Sandbox> => {
    const { sandboxID } = await client.ask("POST /sandboxes-cold", { ...SHAPE, image, timeout: LIFETIME_MS / 1000 });
    return Sandbox.connect(sandboxID, client.sdk);
  };
  await client.verify(await client.start(request, { contents, onTimeout: "pause", furnished: false }));
}

async function pull(client: Client): Promise<void> {
  const { reference: image, contents } = await newImage(client);
  const source = { name: client.newName("pulled"), contents, isSnapshot: false };
  await client.call(() => client.ask("POST /varve/pull", { ...SHAPE, image, name: source.name }));
  await client.addSource(source);
  await client.create(source);
}

async function build(client: Client): Promise<void> {
  const image = await newImage(client);
  const [[path, seed]] = image.contents;
  const copy = `${DISK}/from-build`;
  const source = {
    name: client.newName("built"),
    contents: new Map(image.contents).set(copy, seed),
    isSnapshot: false,
  };
  const template = Template().fromImage(image.reference).runCmd(`busybox cp ${path} ${copy}`, { user: "root" });
  await client.call(() => Template.build(template, source.name, { ...SHAPE, ...client.sdk }));
  await client.addSource(source);
  await client.create(source);
}

export const templateOperations: Operation[] = [
  { name: "cold create", weight: 1, run: cold },
  { name: "pull", weight: 1, run: pull },
  { name: "build", weight: 1, run: build },
];
