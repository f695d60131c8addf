import { z } from "zod";

export const volumeParameter = z.object({ volumeID: z.string() });

export const volumeName = z.string().regex(/^[\w-]{1,128}$/, 'has 1 to 128 letters, digits, "-" and "_"');

export const guestPath = z
  .string()
  .min(1)
  .max(4095)
  .regex(/^[^\0]*$/, "may not hold a NUL");

/** In a query. */
export const flag = z.stringbool().default(false);

const orAbsent = <T extends z.ZodType>(schema: T) => schema.nullish().transform((value) => value ?? undefined);

/** Strict, so that a misspelt `readOnly` or `subPath` does not give a sandbox more than was meant. */
export const volumeMountSchema = z.strictObject({
  name: volumeName,
  path: guestPath,
  subPath: orAbsent(z.string().max(4095)),
  readOnly: orAbsent(z.boolean()),
});
