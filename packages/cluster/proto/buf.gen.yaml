# After changing a .proto file: npm run generate -w packages/cluster
version: v2
clean: true
inputs:
  - directory: proto
plugins:
  - local: protoc-gen-es
    out: src/scheduler/gen
    opt: [target=ts, import_extension=ts, erasable_syntax=true]
