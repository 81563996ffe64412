version: v2
clean: true
managed:
  enabled: true
  override:
    - file_option: go_package
      value: onceward.invalid/onceward/oncewardpb
inputs:
  - directory: ../../proto
plugins:
  - local: [go, tool, protoc-gen-go]
    out: oncewardpb
    opt: module=onceward.invalid/onceward/oncewardpb
  - local: [go, tool, protoc-gen-go-grpc]
    out: oncewardpb
    opt: module=onceward.invalid/onceward/oncewardpb
