version: "2"
linters:
  default: standard
  enable: [depguard, errorlint, gocritic, misspell, nolintlint, revive, unconvert, usestdlibvars]
  settings:
    # Imports run downward: cmd, then internal/bench and internal/conformance, comm, core, coll, coll's
    # subpackages and staging, transport, and the packages under it. Tests may import any layer.
    depguard:
      rules:
        test-support:
          list-mode: lax
          files: ["$all", "!$test", "!${base-path}/internal/testing/**", "!${base-path}/device/drivertest/**", "!${base-path}/examples/internal/exampletest/**", "!${base-path}/bench/**"]
          deny:
            - {pkg: testing, desc: only tests use test support}
            - {pkg: github.com/gpucomm/gpucomm/internal/testing, desc: only tests use test support}
            - {pkg: github.com/gpucomm/gpucomm/device/drivertest, desc: only tests use test support}
        comm:
          list-mode: lax
          files: ["${base-path}/comm/**", "${base-path}/buffer/**", "${base-path}/device/**", "${base-path}/reduceops/**", "${base-path}/staging/**", "${base-path}/internal/**", "!$test", "!${base-path}/internal/bench/**", "!${base-path}/internal/conformance/**", "!${base-path}/internal/testing/**"]
          deny:
            - {pkg: github.com/gpucomm/gpucomm/internal/bench, desc: it is above comm}
            - {pkg: github.com/gpucomm/gpucomm/internal/conformance, desc: it is above comm}
        core:
          list-mode: lax
          files: ["${base-path}/buffer/**", "${base-path}/device/**", "${base-path}/reduceops/**", "${base-path}/staging/**", "${base-path}/internal/**", "!$test", "!${base-path}/internal/bench/**", "!${base-path}/internal/conformance/**", "!${base-path}/internal/testing/**"]
          deny:
            - {pkg: github.com/gpucomm/gpucomm/comm, desc: imports run down from comm through core}
            - {pkg: github.com/gpucomm/gpucomm/internal/core, desc: imports run down from comm through core}
        coll:
          list-mode: lax
          files: ["${base-path}/buffer/**", "${base-path}/device/**", "${base-path}/reduceops/**", "${base-path}/staging/**", "${base-path}/internal/**", "!$test", "!${base-path}/internal/bench/**", "!${base-path}/internal/conformance/**", "!${base-path}/internal/testing/**", "!${base-path}/internal/core/**"]
          deny:
            - {pkg: github.com/gpucomm/gpucomm/internal/coll$, desc: only core imports it}
            - {pkg: github.com/gpucomm/gpucomm/internal/bootstrap, desc: only core imports it}
        algorithms:
          list-mode: lax
          files: ["${base-path}/buffer/**", "${base-path}/device/**", "${base-path}/reduceops/**", "${base-path}/staging/**", "${base-path}/internal/**", "!$test", "!${base-path}/internal/bench/**", "!${base-path}/internal/conformance/**", "!${base-path}/internal/testing/**", "!${base-path}/internal/core/**", "!${base-path}/internal/coll/**"]
          deny:
            - {pkg: github.com/gpucomm/gpucomm/internal/coll/, desc: only core and coll import algorithms}
        transport:
          list-mode: lax
          files: ["${base-path}/buffer/**", "${base-path}/device/**", "${base-path}/reduceops/**", "${base-path}/internal/**", "!$test", "!${base-path}/internal/bench/**", "!${base-path}/internal/conformance/**", "!${base-path}/internal/testing/**", "!${base-path}/internal/core/**", "!${base-path}/internal/coll/**", "!${base-path}/internal/config/**", "!${base-path}/internal/bootstrap/**"]
          deny:
            - {pkg: github.com/gpucomm/gpucomm/staging, desc: it is above transport}
            - {pkg: github.com/gpucomm/gpucomm/internal/config, desc: it is above transport}
        memory:
          list-mode: lax
          files: ["${base-path}/buffer/**", "${base-path}/device/**", "${base-path}/reduceops/**", "${base-path}/internal/memory/**", "${base-path}/internal/heap/**", "${base-path}/internal/wait/**", "!$test"]
          deny:
            - {pkg: github.com/gpucomm/gpucomm/internal/transport, desc: it is above memory and devices}
    revive:
      rules:
        - name: exported
        - name: package-comments
        - name: context-as-argument
          arguments: [{allowTypesBefore: "*testing.T,testing.TB"}]
        - name: error-return
        - name: error-strings
        - name: indent-error-flow
        - name: var-naming
  exclusions:
    presets: [std-error-handling]
    rules:
      # A test's program is a user of the library, whichever package it lies in.
      - linters: [depguard]
        path: /testdata/
      # As with Close, a deferred release has nobody to report to.
      - linters: [errcheck]
        source: '^\s*defer .*\.Free\(\)'
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
