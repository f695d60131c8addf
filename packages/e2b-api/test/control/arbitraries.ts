// Requests made from the OpenAPI document: mostly what it allows, with faults at any depth.
import * as fc from "fast-check";
import type { Json, Operation } from "./support.ts";

/** Values by a field's name. A pinned field is always there, and has no other value. */
export interface Hints {
  readonly likely: Readonly<Record<string, readonly string[]>>;
  readonly pinned: Readonly<Record<string, readonly unknown[]>>;
}

const DEEP = "nested far too deep";
const ODD_TEXTS = [
  "",
  " ",
  "\0",
  "a\r\nb: c",
  "../../x",
  "/",
  "a/b/c",
  "%",
  "%zz",
  "'; --",
  "__proto__",
  "constructor",
];
const ODD_NUMBERS = [0, -1, 0.5, 2 ** 31, 2 ** 53 - 1, 2 ** 53, 1e308];
const text = fc.oneof(
  fc.constantFrom(...ODD_TEXTS, "\ud800", "é😀", "x".repeat(300), "x".repeat(5000)),
  fc.string({ maxLength: 8 }),
);
const fault = fc.oneof(
  text,
  fc.constantFrom(...ODD_NUMBERS, null, true, [], {}, [null], DEEP),
  fc.jsonValue({ maxDepth: 2 }),
);

const mostly = <T>(usual: fc.Arbitrary<T>, rare: fc.Arbitrary<T>): fc.Arbitrary<T> =>
  fc.oneof({ weight: 9, arbitrary: usual }, { weight: 1, arbitrary: rare });

function allowed(schema: Json, name: string, hints: Hints): fc.Arbitrary<unknown> {
  const choices =
    schema.anyOf ??
    schema.oneOf ??
    (Array.isArray(schema.type) && schema.type.map((type: string) => ({ ...schema, type })));
  if (choices) return fc.oneof(...choices.map((choice: Json) => allowed(choice, name, hints)));
  if (schema.enum) return fc.constantFrom(...schema.enum);
  switch (schema.type) {
    case "object": {
      if (!schema.properties)
        return fc.dictionary(text, fieldValue(schema.additionalProperties ?? {}, "", hints), { maxKeys: 3 });
      const fields = Object.entries(schema.properties).map(([key, field]) => {
        const value = fieldValue(field, key, hints);
        // Most optional fields are left out, or a request would seldom be without a fault.
        const isNeeded = schema.required?.includes(key) || Object.hasOwn(hints.pinned, key);
        return [
          key,
          isNeeded
            ? value
            : fc.oneof({ weight: 3, arbitrary: fc.constant(undefined) }, { weight: 1, arbitrary: value }),
        ];
      });
      return fc.record(Object.fromEntries(fields));
    }
    case "array":
      return fc.array(fieldValue(schema.items ?? {}, name, hints), { maxLength: 2 });
    case "string":
      return Object.hasOwn(hints.likely, name)
        ? fc.constantFrom(...hints.likely[name])
        : fc.oneof(text, fc.stringMatching(/^[a-z]{1,8}$/));
    case "integer":
    case "number": {
      const { minimum = 0, maximum = 2 ** 31 } = schema;
      return fc.constantFrom(minimum, minimum + 1, Math.min(maximum, minimum + 300), maximum, minimum - 1, maximum + 1);
    }
    case "boolean":
      return fc.boolean();
    case "null":
      return fc.constant(null);
    default:
      return fc.oneof(fc.constant(null), fault);
  }
}

function fieldValue(schema: Json, name: string, hints: Hints): fc.Arbitrary<unknown> {
  if (Object.hasOwn(hints.pinned, name)) return fc.constantFrom(...hints.pinned[name]);
  return mostly(allowed(schema, name, hints), fault);
}

function encoded(value: unknown): string {
  const text = typeof value === "string" ? value : JSON.stringify(value);
  return encodeURIComponent(text.toWellFormed());
}

/** JSON that `JSON.stringify` itself could not write. */
const serialised = (body: unknown): string =>
  JSON.stringify(body).replaceAll(`"${DEEP}"`, `${"[".repeat(20_000)}${"]".repeat(20_000)}`);

export function requestsFor(
  { route, parameters, body }: Operation,
  hints: Hints,
): fc.Arbitrary<{ route: string; body?: string }> {
  const values = parameters
    .filter((parameter) => parameter.in !== "header")
    .map((parameter) => {
      const value = fieldValue(parameter.schema, parameter.name, hints).map(encoded);
      return fc.tuple(fc.constant(parameter), parameter.required ? value : fc.option(value, { freq: 2 }));
    });
  const target = fc.tuple(...values).map((given) => {
    const query = given.flatMap(([{ name, in: place }, value]) =>
      place === "query" && value !== null ? [`${name}=${value}`] : [],
    );
    // A part that is empty or only dots would make it another route's path.
    const path = route.replace(
      /\{(\w+)\}/g,
      (_, name) => given.find(([one]) => one.name === name)?.[1]?.replace(/^\.*$/, "-") ?? "",
    );
    return `${path}?${query.join("&")}`;
  });
  if (!body) return fc.record({ route: target });
  const whole = allowed(body, "", hints).map(serialised);
  const broken = fc.oneof(
    fc.constantFrom("[]", "1", '"x"', "{", serialised(DEEP)),
    whole.map((json) => json.slice(0, -1)),
  );
  return fc.record({ route: target, body: mostly(whole, broken) });
}
