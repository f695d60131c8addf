/** A set that can also give a member by its position. Positions change at a deletion. */
export class Pool<T> {
  readonly members: T[] = [];
  readonly #positions = new Map<T, number>();

  add(member: T): void {
    if (!this.#positions.has(member)) this.#positions.set(member, this.members.push(member) - 1);
  }

  delete(member: T): void {
    const position = this.#positions.get(member);
    if (position === undefined) return;
    this.#positions.delete(member);
    const last = this.members.pop() as T;
    if (last === member) return;
    this.members[position] = last;
    this.#positions.set(last, position);
  }
}
