version: "2"

linters:
  default: standard
  enable:
    - depguard
    - errorlint
    - gocritic
    - misspell
    - revive
    - testifylint
    - unconvert

  settings:
    # From the top of the layout to its bottom, each rule lists all that some packages may
    # import from this module. A new package needs a rule, and a line in those of its importers.
    depguard:
      rules:
        dependencies:
          list-mode: strict
          files: ["!$test", "!**/conformance/**", "!**/bench/**", "!**/examples/grpc/**"]
          allow: [$gostd, github.com/sdpnet/sdpnet, golang.org/x/sys]
        conformance:
          files: ["**/conformance/**", "!$test"]
          list-mode: lax
          deny: &others [{pkg: github.com/sdpnet/sdpnet, desc: imports point down the table in docs/architecture.md}]
          allow:
            - github.com/sdpnet/sdpnet/conformance
            - github.com/sdpnet/sdpnet/internal/testkit
            - github.com/sdpnet/sdpnet/sdp$
            - github.com/sdpnet/sdpnet/bufpool$
            - github.com/sdpnet/sdpnet/verbs$
        testkit:
          files: ["**/internal/testkit/**", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/internal/testkit
            - github.com/sdpnet/sdpnet/sdp$
        sdp-drivers:
          files: ["**/sdp/drivers.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/sdp/internal/shm$
            - github.com/sdpnet/sdpnet/sdp/internal/rdma$
            - github.com/sdpnet/sdpnet/sdp/internal/transport$
        sdp:
          files: ["**/sdp/*.go", "!**/sdp/drivers.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/internal/conntable$
            - github.com/sdpnet/sdpnet/sdp/internal/transport$
            - github.com/sdpnet/sdpnet/sdp/internal/companion$
            - github.com/sdpnet/sdpnet/sdp/internal/spin$
            - github.com/sdpnet/sdpnet/sdp/internal/peers$
            - github.com/sdpnet/sdpnet/sdp/internal/limits$
            - github.com/sdpnet/sdpnet/sdp/internal/spare$
            - github.com/sdpnet/sdpnet/sdp/internal/realtime$
            - github.com/sdpnet/sdpnet/internal/settings$
        companion:
          files: ["**/sdp/internal/companion/*.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/internal/conntable$
            - github.com/sdpnet/sdpnet/sdp/internal/transport$
            - github.com/sdpnet/sdpnet/sdp/internal/chunks$
            - github.com/sdpnet/sdpnet/sdp/internal/limits$
            - github.com/sdpnet/sdpnet/sdp/internal/spare$
            - github.com/sdpnet/sdpnet/sdp/internal/realtime$
            - github.com/sdpnet/sdpnet/internal/settings$
        shm:
          files: ["**/sdp/internal/shm/*.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/internal/conntable$
            - github.com/sdpnet/sdpnet/sdp/internal/transport$
            - github.com/sdpnet/sdpnet/sdp/internal/spin$
            - github.com/sdpnet/sdpnet/sdp/internal/peers$
            - github.com/sdpnet/sdpnet/sdp/internal/backlog$
            - github.com/sdpnet/sdpnet/sdp/internal/limits$
            - github.com/sdpnet/sdpnet/sdp/internal/spare$
            - github.com/sdpnet/sdpnet/sdp/internal/realtime$
            - github.com/sdpnet/sdpnet/internal/settings$
        rdma:
          files: ["**/sdp/internal/rdma/*.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/internal/conntable$
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire$
            - github.com/sdpnet/sdpnet/sdp/internal/chunks$
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/rsocket$
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/cm$
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint$
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/mem$
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/provider$
            - github.com/sdpnet/sdpnet/sdp/internal/transport$
            - github.com/sdpnet/sdpnet/sdp/internal/peers$
            - github.com/sdpnet/sdpnet/sdp/internal/backlog$
            - github.com/sdpnet/sdpnet/sdp/internal/limits$
            - github.com/sdpnet/sdpnet/sdp/internal/spare$
            - github.com/sdpnet/sdpnet/sdp/internal/realtime$
            - github.com/sdpnet/sdpnet/internal/settings$
            - github.com/sdpnet/sdpnet/bufpool$
            - github.com/sdpnet/sdpnet/verbs$
        rsocket:
          files: ["**/sdp/internal/rdma/rsocket/*.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/internal/conntable$
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint$
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/mem$
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/provider$
            - github.com/sdpnet/sdpnet/sdp/internal/transport$
            - github.com/sdpnet/sdpnet/bufpool$
            - github.com/sdpnet/sdpnet/verbs$
        cm:
          files: ["**/sdp/internal/rdma/cm/*.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint$
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/mem$
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/provider$
            - github.com/sdpnet/sdpnet/sdp/internal/transport$
            - github.com/sdpnet/sdpnet/sdp/internal/limits$
            - github.com/sdpnet/sdpnet/sdp/internal/spare$
            - github.com/sdpnet/sdpnet/sdp/internal/realtime$
            - github.com/sdpnet/sdpnet/verbs$
        endpoint:
          files: ["**/sdp/internal/rdma/endpoint/*.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/mem$
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/provider$
            - github.com/sdpnet/sdpnet/sdp/internal/transport$
            - github.com/sdpnet/sdpnet/sdp/internal/realtime$
            - github.com/sdpnet/sdpnet/sdp/internal/spin$
            - github.com/sdpnet/sdpnet/verbs$
        mem:
          files: ["**/sdp/internal/rdma/mem/*.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/provider$
            - github.com/sdpnet/sdpnet/sdp/internal/transport$
            - github.com/sdpnet/sdpnet/sdp/internal/limits$
            - github.com/sdpnet/sdpnet/sdp/internal/realtime$
            - github.com/sdpnet/sdpnet/bufpool$
            - github.com/sdpnet/sdpnet/verbs$
        faketest:
          files: ["**/sdp/internal/rdma/fake/faketest/*.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/internal/testkit$
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/fake$
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/provider$
            - github.com/sdpnet/sdpnet/verbs$
        fake:
          files: ["**/sdp/internal/rdma/fake/*.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/sdp/internal/rdma/provider$
            - github.com/sdpnet/sdpnet/sdp/internal/realtime$
            - github.com/sdpnet/sdpnet/internal/devicemodel$
            - github.com/sdpnet/sdpnet/verbs$
        provider:
          files: ["**/sdp/internal/rdma/provider/*.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/sdp/internal/spin$
            - github.com/sdpnet/sdpnet/verbs$
        bufpool:
          files: ["**/bufpool/*.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/verbs$
        spin:
          files: ["**/sdp/internal/spin/*.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/sdp/internal/limits$
            - github.com/sdpnet/sdpnet/sdp/internal/realtime$
        support:
          files: ["**/sdp/internal/transport/*.go", "**/sdp/internal/peers/*.go", "**/sdp/internal/backlog/*.go", "**/sdp/internal/limits/*.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/internal/conntable$
            - github.com/sdpnet/sdpnet/sdp/internal/realtime$
            - github.com/sdpnet/sdpnet/internal/settings$
        leaves:
          files: ["**/sdp/internal/rdma/sdpwire/*.go", "**/sdp/internal/spare/*.go", "**/sdp/internal/chunks/*.go", "**/sdp/internal/realtime/*.go", "**/internal/settings/*.go", "**/internal/netpatch/*.go", "**/internal/devicemodel/*.go", "**/verbs/*.go", "!$test"]
          list-mode: lax
          deny: *others
        conntable:
          files: ["**/internal/conntable/*.go", "**/internal/inspect/*.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/internal/conntable$
            - github.com/sdpnet/sdpnet/internal/settings$
        gocmd:
          files: ["**/internal/gocmd/*.go", "!$test"]
          list-mode: lax
          deny: *others
          allow:
            - github.com/sdpnet/sdpnet/internal/netpatch$
        programs:
          files: ["!$test", "!**/cmd/**", "!**/examples/**"]
          deny:
            - pkg: github.com/sdpnet/sdpnet/cmd
              desc: nothing builds on the programs
            - pkg: github.com/sdpnet/sdpnet/examples
              desc: nothing builds on the programs
    errorlint:
      # Readers return io.EOF bare, and system calls a bare Errno: == is right for both.
      comparison: false
    gocritic:
      disabled-checks: [ifElseChain, singleCaseSwitch]
    revive:
      rules:
        - name: exported
          arguments: [disableStutteringCheck]
        - name: package-comments
    testifylint:
      disable: [float-compare, require-error]

  exclusions:
    presets: [std-error-handling]
    rules:
      # Internal methods mostly implement an interface, which has the comment.
      - path: (^|/)internal/
        linters: [revive]
        text: exported method

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
