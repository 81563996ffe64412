version: v2
managed:
  enabled: true
  override:
    - file_option: go_package
      value: load/pb
inputs:
  - directory: ../../../proto
plugins:
  - local: [go, tool, protoc-gen-go]
    out: .
    opt: module=load
