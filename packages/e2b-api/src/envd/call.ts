// What every method of a Connect service is given, and what its streams share.
import type { IncomingMessage } from "node:http";
import type { DescMethod, DescService, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import { Code, ConnectError } from "@connectrpc/connect";
import type { Guest, GuestUser } from "@varve/runtime";

const KEEPALIVE_SECONDS = { default: 90, max: 3600 };

export interface Caller {
  readonly sandboxId: string;
  readonly guest: Guest;
  /** With none, the sandbox's default. */
  readonly userName: string | undefined;
}

export interface Call extends Caller {
  readonly request: IncomingMessage;
  readonly timeoutMs: number | undefined;
  /** Aborts at the timeout, or when the client goes away. */
  readonly signal: AbortSignal;
}

type Input<Method extends DescMethod> = MessageShape<Method["input"]>;
type Output<Method extends DescMethod> = MessageInitShape<Method["output"]>;
type Implementation<Method extends DescMethod> = Method["methodKind"] extends "server_streaming"
  ? (request: Input<Method>, call: Call) => Promise<AsyncIterable<Output<Method>>>
  : Method["methodKind"] extends "client_streaming"
    ? (requests: AsyncIterable<Input<Method>>, call: Call) => Promise<Output<Method>>
    : (request: Input<Method>, call: Call) => Promise<Output<Method>> | Output<Method>;

export type Service<Description extends DescService> = {
  readonly [Name in keyof Description["method"]]: Implementation<Description["method"][Name]>;
};

export async function visit(call: Call): Promise<Caller & { user: GuestUser }> {
  return { ...call, user: await call.guest.user(call.userName) };
}

export const invalid = (message: string): ConnectError => new ConnectError(message, Code.InvalidArgument);

/**
 * Yields `first` and then the source's items, with nothing in their place after each silence of the length that the
 * client asked for. The source is disposed of as soon as the call ends, even if the stream is not being read then.
 */
export async function* streamOf<Item, Message>(
  { request, signal }: Call,
  source: AsyncIterable<Item> & Disposable,
  messages: { first: Message; keepalive: Message; of(item: Item): Message | Promise<Message> },
): AsyncGenerator<Message> {
  const asked = Number(request.headers["keepalive-ping-interval"]);
  const silenceMs = 1000 * (asked >= 1 ? Math.min(asked, KEEPALIVE_SECONDS.max) : KEEPALIVE_SECONDS.default);
  const dispose = (): void => source[Symbol.dispose]();
  let wake = (): void => {};
  using timer = setInterval(() => wake(), silenceMs);
  signal.addEventListener("abort", dispose);
  try {
    signal.throwIfAborted();
    yield messages.first;
    const iterator = source[Symbol.asyncIterator]();
    for (;;) {
      // One reaction for each item, and none for a keepalive: a promise keeps them all, and a silence may last for days.
      let hasCome = false;
      const onCome = (): void => {
        hasCome = true;
        wake();
      };
      const next = iterator.next();
      next.then(onCome, onCome);
      while (!hasCome) {
        await new Promise<void>((resolve) => {
          wake = resolve;
        });
        if (!hasCome) yield messages.keepalive;
      }
      const { done, value } = await next;
      if (done) return signal.throwIfAborted();
      timer.refresh();
      yield await messages.of(value);
    }
  } finally {
    signal.removeEventListener("abort", dispose);
    dispose();
  }
}
