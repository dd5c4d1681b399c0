// Package testenv tells tests what the machine offers.
package testenv

import (
	"flag"
	"os"
	"path/filepath"
	"testing"
)

var long = flag.Bool("long", false, "also run the huge and the timed tests")

// IsLong reports whether the -long flag was given.
func IsLong() bool { return *long }

// Long skips the test without the -long flag.
func Long(t testing.TB) {
	t.Helper()
	if !*long {
		t.Skip("needs -long")
	}
}

// Missing ends a test that lacks what: as a skip, or as a failure if GPUCOMM_TEST_STRICT is set.
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("GPUCOMM_TEST_STRICT") != "" {
		t.Fatalf("%s is missing, and GPUCOMM_TEST_STRICT is set", what)
	}
	t.Skipf("%s is missing; ci/install sets it up", what)
}

// Tool returns a path inside GPUCOMM_TEST_TOOLS, where ci/install puts one conda-forge environment
// per folder, and calls [Missing] if it is not there.
func Tool(t testing.TB, elem ...string) string {
	t.Helper()
	root, name := os.Getenv("GPUCOMM_TEST_TOOLS"), filepath.Join(elem...)
	path := filepath.Join(root, name)
	if _, err := os.Stat(path); root == "" || err != nil {
		Missing(t, "$GPUCOMM_TEST_TOOLS/"+name)
	}
	return path
}
