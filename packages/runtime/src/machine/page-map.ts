export { type Range, readPageMap } from "../vmm/page-map.ts";
