// What every method of a Connect service is given, and what its streams share.
import { Code, ConnectError, createContextKey, type HandlerContext } from "@connectrpc/connect";
import type { Guest, GuestUser } from "@varve/runtime";

const KEEPALIVE_SECONDS = { default: 90, max: 3600 };

export interface Caller {
  readonly sandboxId: string;
  readonly guest: Guest;
  /** With none, the sandbox's default. */
  readonly userName: string | undefined;
}

export const CALLER = createContextKey<Caller | undefined>(undefined);

export function callerOf(context: HandlerContext): Caller {
  const caller = context.values.get(CALLER);
  if (!caller) throw new Error("A method was called outside a sandbox.");
  return caller;
}

export async function visit(context: HandlerContext): Promise<Caller & { user: GuestUser }> {
  const caller = callerOf(context);
  return { ...caller, user: await caller.guest.user(caller.userName) };
}

export const invalid = (message: string): ConnectError => new ConnectError(message, Code.InvalidArgument);

/**
 * Yields `first` and then the source's items, with nothing in their place after each silence of the length that the
 * client asked for. The source is disposed of as soon as the call ends, even if the stream is not being read then.
 */
export async function* streamOf<Item, Message>(
  context: HandlerContext,
  source: AsyncIterable<Item> & Disposable,
  messages: { first: Message; keepalive: Message; of(item: Item): Message | Promise<Message> },
): AsyncGenerator<Message> {
  const { signal } = context;
  const asked = Number(context.requestHeader.get("keepalive-ping-interval"));
  const silenceMs = 1000 * (asked >= 1 ? Math.min(asked, KEEPALIVE_SECONDS.max) : KEEPALIVE_SECONDS.default);
  const dispose = (): void => source[Symbol.dispose]();
  let onSilence = (): void => {};
  using timer = setInterval(() => onSilence(), silenceMs);
  signal.addEventListener("abort", dispose);
  try {
    signal.throwIfAborted();
    yield messages.first;
    const iterator = source[Symbol.asyncIterator]();
    for (let next = iterator.next(); ; ) {
      const result = await new Promise<IteratorResult<Item> | undefined>((resolve, reject) => {
        onSilence = () => resolve(undefined);
        next.then(resolve, reject);
      });
      if (result?.done) return signal.throwIfAborted();
      timer.refresh();
      yield result ? await messages.of(result.value) : messages.keepalive;
      if (result) next = iterator.next();
    }
  } finally {
    signal.removeEventListener("abort", dispose);
    dispose();
  }
}
