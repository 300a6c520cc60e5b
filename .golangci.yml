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
    # Imports point down: programs, conformance, sdp, sdp/internal, bufpool, verbs.
    depguard:
      rules:
        dependencies:
          list-mode: strict
          files: ["!$test", "!**/conformance/**", "!**/bench/**"]
          allow: [$gostd, github.com/sdpnet/sdpnet, golang.org/x/sys]
        verbs:
          files: ["**/verbs/**", "!$test"]
          list-mode: lax
          allow: [github.com/sdpnet/sdpnet/verbs]
          deny:
            - pkg: github.com/sdpnet/sdpnet
              desc: verbs is the lowest layer
        bufpool:
          files: ["**/bufpool/**", "!$test"]
          list-mode: lax
          allow: [github.com/sdpnet/sdpnet/bufpool, github.com/sdpnet/sdpnet/verbs]
          deny:
            - pkg: github.com/sdpnet/sdpnet
              desc: bufpool builds on verbs alone
        transports:
          files: ["**/sdp/internal/**", "!$test"]
          deny:
            - pkg: github.com/sdpnet/sdpnet/sdp$
              desc: sdp imports its internal packages, never the reverse
        library:
          files: ["**/sdp/*.go", "**/sdp/internal/**", "!$test"]
          deny:
            - pkg: github.com/sdpnet/sdpnet/conformance
              desc: only tests and programs may use the conformance suite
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
